/* Notices change by comparing words of memory. It uses CPython's API alone.
 *
 * A Snapshot holds the words that some guards depended on when they passed, and owns none of the
 * objects that those words lie in. It is safe to read because each object is reached through an
 * earlier word: the comparison stops at the first difference, and runs no Python code.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <structmember.h>

#include "dict_versions.h"
#include "tensor_metadata.h"

#if defined(Py_GIL_DISABLED) || SIZEOF_VOID_P != 8 || PY_BIG_ENDIAN
#error "The extension needs the GIL and a 64-bit little-endian machine."
#endif

typedef struct {
    const uint64_t *address;
    uint64_t mask, expected;
} Word;

#define TYPE_OF_LIVE_OBJECT 0 /* a mask that marks the address as that of an `ob_type` */

typedef struct {
    PyObject *tensor;
    Metadata metadata;
} TensorEntry;

#define VECTOR(Item) struct { Item *items; Py_ssize_t length; }

/* Room doubles each time that the length reaches a power of two. */
static int make_room(void **items, Py_ssize_t length, size_t size) {
    if (length & (length - 1)) return 0;
    void *grown = PyMem_Realloc(*items, (length ? 2 * length : 1) * size);
    if (!grown) return PyErr_NoMemory(), -1;
    *items = grown;
    return 0;
}

#define APPEND(vector, item) \
    (make_room((void **)&(vector).items, (vector).length, sizeof(item)) < 0 \
         ? -1 : ((vector).items[(vector).length++] = (item), 0))

typedef struct {
    PyObject_HEAD
    PyObject *anchor; /* only ever compared */
    PyObject *kept;
    Py_ssize_t hits;
    VECTOR(Word) words;
    VECTOR(TensorEntry) tensors;
    VECTOR(Stamp *) stamps;
    VECTOR(PyObject *) results;
} Snapshot;

static PyObject *snapshot_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *anchor, *kept;
    if (!PyArg_ParseTuple(args, "OO", &anchor, &kept)) return NULL;
    Snapshot *self = (Snapshot *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->anchor = anchor;
    self->kept = Py_NewRef(kept);
    return (PyObject *)self;
}

static void snapshot_dealloc(Snapshot *self) {
    for (Py_ssize_t i = 0; i < self->stamps.length; i++) release_stamp(self->stamps.items[i]);
    PyMem_Free(self->words.items);
    PyMem_Free(self->tensors.items);
    PyMem_Free(self->stamps.items);
    PyMem_Free(self->results.items);
    Py_XDECREF(self->kept);
    Py_TYPE(self)->tp_free(self);
}

/* Each `watch_` method gives a number that sums up what it found, or None if it cannot watch. */

static int add_word(Snapshot *self, const void *address, uint64_t mask) {
    Word word = {address, mask, *(const uint64_t *)address & mask};
    return APPEND(self->words, word);
}

static PyObject *watch_masked(Snapshot *self, const void *address, uint64_t mask) {
    if (add_word(self, address, mask) < 0) return NULL;
    return PyLong_FromUnsignedLongLong(*(const uint64_t *)address & mask);
}

static PyObject *watch(Snapshot *self, const void *address) {
    return watch_masked(self, address, UINT64_MAX);
}

/* Some of CPython's stores release the old value before they change the version of the dict or
 * class, and that can run any code, or another thread. So the object also has to be alive. */
static PyObject *watch_type(Snapshot *self, PyObject *obj) {
    Word word = {(const uint64_t *)&obj->ob_type, TYPE_OF_LIVE_OBJECT, (uintptr_t)obj->ob_type};
    if (APPEND(self->words, word) < 0) return NULL;
    return PyLong_FromUnsignedLongLong(word.expected);
}

static PyObject *watch_dict(Snapshot *self, PyObject *dict) {
    if (!PyDict_Check(dict)) Py_RETURN_NONE;
    Stamp *stamp = acquire_stamp(dict);
    if (!stamp) return NULL;
    if (APPEND(self->stamps, stamp) < 0) return release_stamp(stamp), NULL;
    return watch(self, version_of(stamp));
}

/* CPython zeroes the tag when the class or a base changes, and never gives one out twice. */
static PyObject *watch_class(Snapshot *self, PyObject *obj) {
    if (!PyType_Check(obj)) Py_RETURN_NONE;
    PyTypeObject *cls = (PyTypeObject *)obj;
#if PY_VERSION_HEX >= 0x030C0000
    if (!PyUnstable_Type_AssignVersionTag(cls)) Py_RETURN_NONE;
#else
    PyObject *name = PyUnicode_InternFromString("__init__");
    if (!name) return NULL;
    _PyType_Lookup(cls, name);
    Py_DECREF(name);
    if (!PyType_HasFeature(cls, Py_TPFLAGS_VALID_VERSION_TAG)) Py_RETURN_NONE;
#endif
    if (!cls->tp_version_tag) Py_RETURN_NONE;
    /* Registering with `Sequence` or `Mapping` sets a flag, and leaves the tag as it is. */
    if (add_word(self, &cls->tp_flags, UINT32_MAX) < 0) return NULL;
    return watch_masked(self, &cls->tp_version_tag, UINT32_MAX);
}

static PyObject *watch_life(Snapshot *self, PyObject *ref) {
    if (!PyWeakref_CheckRef(ref)) Py_RETURN_NONE;
    return watch(self, &((PyWeakReference *)ref)->wr_object);
}

static PyObject *watch_namespace(Snapshot *self, PyObject *obj) {
    PyObject **address = PyType_Check(obj) ? NULL : _PyObject_GetDictPtr(obj);
    if (!address || !*address) Py_RETURN_NONE;
    return watch(self, address);
}

static PyObject *watch_length(Snapshot *self, PyObject *sequence) {
    if (!PyList_Check(sequence) && !PyTuple_Check(sequence)) Py_RETURN_NONE;
    return watch(self, &((PyVarObject *)sequence)->ob_size);
}

static PyObject *watch_item(Snapshot *self, PyObject *args) {
    PyObject *sequence;
    Py_ssize_t index;
    if (!PyArg_ParseTuple(args, "On", &sequence, &index)) return NULL;
    if (!PyList_Check(sequence) && !PyTuple_Check(sequence)) Py_RETURN_NONE;
    if (index < 0) index += Py_SIZE(sequence);
    if (index < 0 || index >= Py_SIZE(sequence)) Py_RETURN_NONE;
    PyObject **items = PySequence_Fast_ITEMS(sequence);
    if (add_word(self, &((PyVarObject *)sequence)->ob_size, UINT64_MAX) < 0) return NULL;
    if (PyList_Check(sequence)) {
        if (add_word(self, &((PyListObject *)sequence)->ob_item, UINT64_MAX) < 0) return NULL;
    }
    if (add_word(self, items + index, UINT64_MAX) < 0) return NULL;
    return PyLong_FromSize_t((size_t)items[index] + Py_SIZE(sequence));
}

/* Fields that are read through a getter, but are plain pointers all the same. */
static const struct {
    PyTypeObject *owner;
    const char *name;
    size_t offset;
} GETTER_FIELDS[] = {
    {&PyFunction_Type, "__code__", offsetof(PyFunctionObject, func_code)},
    {&PyFunction_Type, "__defaults__", offsetof(PyFunctionObject, func_defaults)},
    {&PyFunction_Type, "__kwdefaults__", offsetof(PyFunctionObject, func_kwdefaults)},
    {&PyFunction_Type, "__name__", offsetof(PyFunctionObject, func_name)},
    {&PyFunction_Type, "__qualname__", offsetof(PyFunctionObject, func_qualname)},
    {&PyCell_Type, "cell_contents", offsetof(PyCellObject, ob_ref)},
};

static PyObject *watch_field(Snapshot *self, PyObject *args) {
    PyObject *obj, *descriptor;
    if (!PyArg_ParseTuple(args, "OO", &obj, &descriptor)) return NULL;
    int is_member = Py_IS_TYPE(descriptor, &PyMemberDescr_Type);
    if (!is_member && !Py_IS_TYPE(descriptor, &PyGetSetDescr_Type)) Py_RETURN_NONE;
    if (!PyObject_TypeCheck(obj, PyDescr_TYPE(descriptor))) Py_RETURN_NONE;
    if (is_member) {
        PyMemberDef *member = ((PyMemberDescrObject *)descriptor)->d_member;
        if (member->type != T_OBJECT && member->type != T_OBJECT_EX) Py_RETURN_NONE;
        return watch(self, (char *)obj + member->offset);
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(GETTER_FIELDS); i++) {
        if (GETTER_FIELDS[i].owner == PyDescr_TYPE(descriptor) &&
            PyUnicode_CompareWithASCIIString(PyDescr_NAME(descriptor), GETTER_FIELDS[i].name) == 0)
            return watch(self, (char *)obj + GETTER_FIELDS[i].offset);
    }
    Py_RETURN_NONE;
}

static PyObject *watch_tensor(Snapshot *self, PyObject *tensor) {
    TensorEntry entry = {.tensor = tensor};
    if (!read_metadata(tensor, &entry.metadata)) Py_RETURN_NONE;
    if (APPEND(self->tensors, entry) < 0) return NULL;
    return PyLong_FromUnsignedLongLong(digest_metadata(&entry.metadata));
}

static PyObject *add_result(Snapshot *self, PyObject *obj) {
    if (APPEND(self->results, obj) < 0) return NULL;
    Py_RETURN_NONE;
}

static int is_unchanged(const Word *word) {
    if (word->mask != TYPE_OF_LIVE_OBJECT) return (*word->address & word->mask) == word->expected;
    PyObject *obj = (PyObject *)((char *)word->address - offsetof(PyObject, ob_type));
    return *word->address == word->expected && Py_REFCNT(obj) != 0;
}

static int holds(const Snapshot *self) {
    for (const Word *word = self->words.items, *end = word + self->words.length; word < end; word++)
        if (!is_unchanged(word)) return 0;
    for (Py_ssize_t i = 0; i < self->tensors.length; i++) {
        const TensorEntry *entry = &self->tensors.items[i];
        if (!has_metadata(entry->tensor, &entry->metadata, 0)) return 0;
    }
    return 1;
}

static PyObject *snapshot_holds(Snapshot *self, PyObject *anchor) {
    return PyBool_FromLong(anchor == self->anchor && holds(self));
}

static PyMethodDef snapshot_methods[] = {
    {"watch_type", (PyCFunction)watch_type, METH_O, NULL},
    {"watch_dict", (PyCFunction)watch_dict, METH_O, NULL},
    {"watch_class", (PyCFunction)watch_class, METH_O, NULL},
    {"watch_life", (PyCFunction)watch_life, METH_O, NULL},
    {"watch_namespace", (PyCFunction)watch_namespace, METH_O, NULL},
    {"watch_length", (PyCFunction)watch_length, METH_O, NULL},
    {"watch_item", (PyCFunction)watch_item, METH_VARARGS, NULL},
    {"watch_field", (PyCFunction)watch_field, METH_VARARGS, NULL},
    {"watch_tensor", (PyCFunction)watch_tensor, METH_O, NULL},
    {"add_result", (PyCFunction)add_result, METH_O, NULL},
    {"holds", (PyCFunction)snapshot_holds, METH_O, NULL},
    {NULL},
};

static PyMemberDef snapshot_members[] = {
    {"hits", T_PYSSIZET, offsetof(Snapshot, hits), READONLY, NULL},
    {NULL},
};

static PyTypeObject SnapshotType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magneto._guards._native.Snapshot",
    .tp_basicsize = sizeof(Snapshot),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = snapshot_new,
    .tp_dealloc = (destructor)snapshot_dealloc,
    .tp_methods = snapshot_methods,
    .tp_members = snapshot_members,
};

static PyObject *results_if_unchanged(Snapshot *self) {
    /* Allocating can start a collection, and so run any code. It has to come first. */
    PyObject *results = PyTuple_New(self->results.length);
    if (!results) return NULL;
    if (!holds(self)) {
        Py_DECREF(results);
        Py_RETURN_NONE;
    }
    for (Py_ssize_t i = 0; i < self->results.length; i++)
        PyTuple_SET_ITEM(results, i, Py_NewRef(self->results.items[i]));
    self->hits++;
    return results;
}

static PyObject *recall(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyList_CheckExact(args[0]))
        return PyErr_Format(PyExc_TypeError, "recall takes a list of snapshots and an anchor");
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(args[0]); i++) {
        Snapshot *snapshot = (Snapshot *)PyList_GET_ITEM(args[0], i);
        if (Py_IS_TYPE(snapshot, &SnapshotType) && snapshot->anchor == args[1]) {
            Py_INCREF(snapshot);
            PyObject *results = results_if_unchanged(snapshot);
            Py_DECREF(snapshot);
            return results;
        }
    }
    Py_RETURN_NONE;
}

static PyObject *names_are(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyList_CheckExact(args[0]) || !PyList_CheckExact(args[1]))
        return PyErr_Format(PyExc_TypeError, "names_are takes two lists");
    if (PyList_GET_SIZE(args[0]) != PyList_GET_SIZE(args[1])) Py_RETURN_FALSE;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(args[0]); i++) {
        PyObject *found = PyList_GET_ITEM(args[0], i), *name = PyList_GET_ITEM(args[1], i);
        if (found != name && !(PyUnicode_CheckExact(found) && PyUnicode_CheckExact(name) &&
                               PyUnicode_Compare(found, name) == 0))
            Py_RETURN_FALSE;
    }
    Py_RETURN_TRUE;
}

/* Each question is a tuple: a function, its expected answer, and then its arguments. */
static PyObject *answers_are(PyObject *Py_UNUSED(module), PyObject *questions) {
    if (!PyTuple_CheckExact(questions))
        return PyErr_Format(PyExc_TypeError, "answers_are takes a tuple of questions");
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(questions); i++) {
        PyObject *question = PyTuple_GET_ITEM(questions, i);
        if (!PyTuple_CheckExact(question) || PyTuple_GET_SIZE(question) < 2)
            return PyErr_Format(PyExc_TypeError, "a question is a tuple of two items or more");
        PyObject **parts = PySequence_Fast_ITEMS(question);
        size_t count = PyTuple_GET_SIZE(question) - 2;
        PyObject *answer = PyObject_Vectorcall(parts[0], parts + 2, count, NULL);
        if (!answer) return NULL;
        int is_expected = PyObject_RichCompareBool(answer, parts[1], Py_EQ);
        Py_DECREF(answer);
        if (is_expected <= 0) return is_expected < 0 ? NULL : Py_NewRef(Py_False);
    }
    Py_RETURN_TRUE;
}

static PyMethodDef functions[] = {
    {"answers_are", answers_are, METH_O, NULL},
    {"recall", (PyCFunction)(void (*)(void))recall, METH_FASTCALL, NULL},
    {"names_are", (PyCFunction)(void (*)(void))names_are, METH_FASTCALL, NULL},
    {"set_tensor_layout", set_tensor_layout, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "magneto._guards._native", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    if (start_watching_dicts() < 0) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &SnapshotType) < 0 ||
                   PyModule_AddType(module, &TensorCheckType) < 0))
        Py_CLEAR(module);
    return module;
}
