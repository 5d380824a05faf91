from setuptools import Extension, setup

FOLDER = "src/magneto/_guards"

setup(
    ext_modules=[
        Extension(
            "magneto._guards._native",
            [f"{FOLDER}/_native.c"],
            depends=[f"{FOLDER}/dict_versions.h", f"{FOLDER}/tensor_metadata.h"],
            optional=True,  # without a C compiler, guards run in Python
        )
    ]
)
