/* A word for each dict that changes whenever the dict does, and never has one value twice. */

#if PY_VERSION_HEX < 0x030C0000

typedef PyDictObject Stamp;

static int start_watching_dicts(void) { return 0; }
static Stamp *acquire_stamp(PyObject *dict) { return (Stamp *)dict; }
static void release_stamp(Stamp *Py_UNUSED(stamp)) {}
static const uint64_t *version_of(Stamp *stamp) { return &stamp->ma_version_tag; }

#else

typedef struct Stamp {
    uint64_t version;
    PyObject *dict; /* NULL once it has been freed */
    Py_ssize_t users;
    struct Stamp *next;
} Stamp;

#define BUCKETS 16384

static Stamp *buckets[BUCKETS];
static uint64_t last_version;
static int watcher;

static Stamp **link_to(PyObject *dict) {
    Stamp **link = &buckets[((uintptr_t)dict >> 6) % BUCKETS];
    while (*link && (*link)->dict != dict) link = &(*link)->next;
    return link;
}

static int on_dict_event(PyDict_WatchEvent event, PyObject *dict, PyObject *Py_UNUSED(key),
                         PyObject *Py_UNUSED(value)) {
    Stamp **link = link_to(dict), *stamp = *link;
    if (!stamp) return 0;
    stamp->version = ++last_version;
    if (event == PyDict_EVENT_DEALLOCATED) {
        *link = stamp->next;
        stamp->dict = NULL;
    }
    return 0;
}

static int start_watching_dicts(void) {
    if ((watcher = PyDict_AddWatcher(on_dict_event)) >= 0) return 0;
    PyErr_SetString(PyExc_ImportError, "all of CPython's dict watchers are in use");
    return -1;
}

static Stamp *acquire_stamp(PyObject *dict) {
    Stamp **link = link_to(dict);
    if (!*link) {
        if (PyDict_Watch(watcher, dict) < 0) return NULL;
        Stamp *stamp = PyMem_RawMalloc(sizeof(Stamp));
        if (!stamp) return (Stamp *)PyErr_NoMemory();
        *stamp = (Stamp){.version = ++last_version, .dict = dict};
        *link = stamp;
    }
    (*link)->users++;
    return *link;
}

/* The dict stays watched, since at shutdown it may have been freed with no event. */
static void release_stamp(Stamp *stamp) {
    if (--stamp->users) return;
    if (stamp->dict) *link_to(stamp->dict) = stamp->next;
    PyMem_RawFree(stamp);
}

static const uint64_t *version_of(Stamp *stamp) { return &stamp->version; }

#endif
