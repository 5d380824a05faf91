/* A tensor's metadata, read from its C++ object. `_torch/memory_layout.py` finds where it lies. */

#define INLINE_DIMS 5

typedef struct {
    uint64_t ndim;
    int64_t sizes[INLINE_DIMS], strides[INLINE_DIMS];
    int64_t storage_offset, numel;
    uint64_t dtype_and_device; /* in the low five bytes */
    uint64_t dispatch_keys;    /* which tell the layout, and the conjugate and negative bits */
} TensorFields;

#define DTYPE_AND_DEVICE 0xFFFFFFFFFFu

typedef struct {
    TensorFields fields;
    _Bool requires_grad;
} Metadata;

static struct {
    PyTypeObject *base; /* NULL while the layout is unknown */
    Py_ssize_t object_offset, fields_offset;
    _Bool (*requires_grad)(const void *);
} tensor_layout;

static PyObject *set_tensor_layout(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *base;
    unsigned long long requires_grad;
    if (!PyArg_ParseTuple(args, "O!nnK", &PyType_Type, &base, &tensor_layout.object_offset,
                          &tensor_layout.fields_offset, &requires_grad))
        return NULL;
    tensor_layout.requires_grad = (_Bool (*)(const void *))(uintptr_t)requires_grad;
    tensor_layout.base = requires_grad ? (PyTypeObject *)Py_NewRef(base) : NULL;
    Py_RETURN_NONE;
}

static const char *object_of(PyObject *tensor) {
    return *(const char **)((char *)tensor + tensor_layout.object_offset);
}

static int is_tensor(PyObject *obj) {
    return tensor_layout.base && PyObject_TypeCheck(obj, tensor_layout.base);
}

static int read_metadata(PyObject *tensor, Metadata *metadata) {
    const char *object = is_tensor(tensor) ? object_of(tensor) : NULL;
    if (!object) return 0;
    const TensorFields *fields = (const TensorFields *)(object + tensor_layout.fields_offset);
    if (fields->ndim > INLINE_DIMS) return 0;
    metadata->fields = *fields;
    metadata->requires_grad = tensor_layout.requires_grad(object);
    return 1;
}

/* `varying` has a bit for each size that may differ. If one may, so may all the strides. */
static int has_metadata(PyObject *tensor, const Metadata *metadata, unsigned long varying) {
    const char *object = object_of(tensor);
    if (!object) return 0;
    const TensorFields *found = (const TensorFields *)(object + tensor_layout.fields_offset);
    const TensorFields *expected = &metadata->fields;
    if (found->ndim != expected->ndim || found->dispatch_keys != expected->dispatch_keys ||
        (found->dtype_and_device ^ expected->dtype_and_device) & DTYPE_AND_DEVICE)
        return 0;
    for (uint64_t dim = 0; dim < expected->ndim; dim++) {
        if (found->sizes[dim] != expected->sizes[dim] && !(varying >> dim & 1)) return 0;
        if (found->strides[dim] != expected->strides[dim] && !varying) return 0;
    }
    return tensor_layout.requires_grad(object) == metadata->requires_grad;
}

static uint64_t digest_metadata(const Metadata *metadata) {
    const TensorFields *fields = &metadata->fields;
    uint64_t digest = fields->dispatch_keys + (fields->dtype_and_device & DTYPE_AND_DEVICE);
    for (uint64_t dim = 0; dim < fields->ndim; dim++)
        digest = (digest * 1000003 + fields->sizes[dim]) * 1000003 + fields->strides[dim];
    return digest * 2 + metadata->requires_grad;
}

/* Passes a tensor that is like the last one to pass `matches`, and asks `matches` of any other. */
typedef struct {
    PyObject_HEAD
    PyObject *matches;
    unsigned long varying;
    int knows_one;
    Metadata last;
} TensorCheck;

static PyObject *check_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *matches;
    unsigned long varying;
    if (!PyArg_ParseTuple(args, "Ok", &matches, &varying)) return NULL;
    TensorCheck *self = (TensorCheck *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->matches = Py_NewRef(matches);
    self->varying = varying;
    return (PyObject *)self;
}

static void check_dealloc(TensorCheck *self) {
    Py_DECREF(self->matches);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *check_matches(TensorCheck *self, PyObject *tensor) {
    if (self->knows_one && is_tensor(tensor) && has_metadata(tensor, &self->last, self->varying))
        Py_RETURN_TRUE;
    Metadata before;
    int is_readable = read_metadata(tensor, &before);
    PyObject *answer = PyObject_CallOneArg(self->matches, tensor);
    if (answer == Py_True && is_readable && has_metadata(tensor, &before, 0)) {
        self->last = before;
        self->knows_one = 1;
    }
    return answer;
}

static PyMethodDef check_methods[] = {
    {"matches", (PyCFunction)check_matches, METH_O, NULL},
    {NULL},
};

static PyTypeObject TensorCheckType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magneto._guards._native.TensorCheck",
    .tp_basicsize = sizeof(TensorCheck),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = check_new,
    .tp_dealloc = (destructor)check_dealloc,
    .tp_methods = check_methods,
};
