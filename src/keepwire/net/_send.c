/* Writes to many connections at once. sending.py holds the Python twin, and says what both promise. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <sys/socket.h>

#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0 /* macOS; Python ignores SIGPIPE anyway. */
#endif
#if defined(__linux__) && __has_include(<linux/io_uring.h>)
#include <linux/io_uring.h>
#endif

#include "_seal.h"

enum { BATCH = 256, AHEAD = 6, SEALS = 1 << 29, MAX_SEALED = 256 * 1024, SEND_FLAGS = MSG_DONTWAIT | MSG_NOSIGNAL };

typedef struct {
    int fd;
    const char *data;
    ssize_t size, sent;
    char *sealed; /* `data`, if it is our own sealed copy. */
} Write;

/* Sets `sent` of every write whose descriptor is not negative. Runs without the GIL. */
typedef void (*Sender)(Write *writes, int count);

static void send_by_loop(Write *writes, int count) {
    for (Write *w = writes; w < writes + count; w++)
        if (w->fd >= 0) w->sent = send(w->fd, w->data, w->size, SEND_FLAGS);
}

#ifdef IORING_SETUP_DEFER_TASKRUN
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct {
    int fd;
    unsigned *sq_head, *sq_tail, *cq_head, *cq_tail, sq_mask, cq_mask;
    struct io_uring_sqe *sqes;
    struct io_uring_cqe *cqes;
} ring = {.fd = -1};

static int ring_open(void) {
    struct io_uring_params p = {
        .flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_SUBMIT_ALL};
    int fd = syscall(__NR_io_uring_setup, BATCH, &p);
    if (fd < 0) return -1;
    /* Every kernel that knows those flags maps both queues at once. */
    size_t size = Py_MAX(p.sq_off.array + p.sq_entries * sizeof(unsigned),
                         p.cq_off.cqes + p.cq_entries * sizeof(struct io_uring_cqe));
    size_t sqes_size = p.sq_entries * sizeof(struct io_uring_sqe);
    char *queues = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, IORING_OFF_SQ_RING);
    void *sqes = mmap(NULL, sqes_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, IORING_OFF_SQES);
    if (queues == MAP_FAILED || sqes == MAP_FAILED) {
        int cause = errno;
        if (queues != MAP_FAILED) munmap(queues, size);
        if (sqes != MAP_FAILED) munmap(sqes, sqes_size);
        close(fd);
        errno = cause;
        return -1;
    }
    for (unsigned i = 0; i < p.sq_entries; i++) ((unsigned *)(queues + p.sq_off.array))[i] = i;
    ring.sq_head = (unsigned *)(queues + p.sq_off.head);
    ring.sq_tail = (unsigned *)(queues + p.sq_off.tail);
    ring.cq_head = (unsigned *)(queues + p.cq_off.head);
    ring.cq_tail = (unsigned *)(queues + p.cq_off.tail);
    ring.sq_mask = p.sq_entries - 1;
    ring.cq_mask = p.cq_entries - 1;
    ring.cqes = (struct io_uring_cqe *)(queues + p.cq_off.cqes);
    ring.sqes = sqes;
    ring.fd = fd;
    return 0;
}

/* MSG_DONTWAIT makes each send finish inside the call that submits it, so none outlives its data. */
static void send_by_ring(Write *writes, int count) {
    unsigned start = *ring.sq_tail, tail = start, reaped = 0;
    for (int i = 0; i < count; i++)
        if (writes[i].fd >= 0)
            ring.sqes[tail++ & ring.sq_mask] = (struct io_uring_sqe){
                .opcode = IORING_OP_SEND, .fd = writes[i].fd, .addr = (uintptr_t)writes[i].data,
                .len = writes[i].size, .msg_flags = SEND_FLAGS, .user_data = i};
    __atomic_store_n(ring.sq_tail, tail, __ATOMIC_RELEASE);
    while (reaped < tail - start) {
        unsigned unsubmitted = tail - __atomic_load_n(ring.sq_head, __ATOMIC_ACQUIRE);
        long result = syscall(__NR_io_uring_enter, ring.fd, unsubmitted, tail - start - reaped,
                              IORING_ENTER_GETEVENTS, NULL, 0);
        if (result < 0 && errno != EINTR) {
            /* Take back what the kernel did not accept. It reads as unsent, and goes to outboxes. */
            tail = __atomic_load_n(ring.sq_head, __ATOMIC_ACQUIRE);
            __atomic_store_n(ring.sq_tail, tail, __ATOMIC_RELEASE);
        }
        unsigned head = *ring.cq_head, end = __atomic_load_n(ring.cq_tail, __ATOMIC_ACQUIRE);
        for (; head != end; head++, reaped++)
            writes[ring.cqes[head & ring.cq_mask].user_data].sent = ring.cqes[head & ring.cq_mask].res;
        __atomic_store_n(ring.cq_head, head, __ATOMIC_RELEASE);
    }
}
#endif

static PyObject *direct_name, *keys_name;

static Keys *keys_in(PyObject *state) {
    if (PyByteArray_Check(state) && PyByteArray_GET_SIZE(state) >= (Py_ssize_t)sizeof(Keys))
        return (Keys *)PyByteArray_AS_STRING(state);
    PyErr_SetString(PyExc_TypeError, "expected the keys as a bytearray");
    return NULL;
}

/* Points the write at a sealed copy of its data. If that is Python's job, the write takes nothing. */
static int seal_write(Write *write, PyObject *connection) {
    PyObject *state = PyObject_GetAttr(connection, keys_name);
    if (!state) return -1;
    int status = -1;
    Keys *keys = keys_in(state);
    if (!keys) goto done;
    size_t size = sealed_size(keys, write->size);
    if (!size) {
        write->fd = -1, status = 0;
    } else if (!(write->sealed = PyMem_Malloc(size))) {
        PyErr_NoMemory();
    } else if (!seal(keys, (const uint8_t *)write->data, write->size, (uint8_t *)write->sealed)) {
        PyErr_SetString(PyExc_OSError, "libcrypto failed to seal a record");
    } else {
        write->data = write->sealed, write->size = size, status = 0;
    }
done:
    Py_DECREF(state);
    return status;
}

static int describe(Write *write, PyObject *connection, PyObject *data) {
    write->sealed = NULL;
    if (!PyBytes_Check(data)) {
        PyErr_SetString(PyExc_TypeError, "expected bytes, or a tuple of bytes for each connection");
        return -1;
    }
    PyObject *direct = PyObject_GetAttr(connection, direct_name);
    if (!direct) return -1;
    long fd = PyLong_AsLong(direct);
    Py_DECREF(direct);
    if (fd == -1 && PyErr_Occurred()) return -1;
    if (fd < 0 || fd >= 2 * SEALS) fd = -1;
    *write = (Write){fd < 0 ? -1 : (int)(fd & ~SEALS), PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data), 0, NULL};
    return fd >= SEALS ? seal_write(write, connection) : 0;
}

static int add_if_short(PyObject *shorts, const Write *write, PyObject *connection) {
    if (write->sent == write->size) return 0;
    Py_ssize_t sent = Py_MAX(write->sent, 0);
    PyObject *pair = write->sealed ? Py_BuildValue("Oy#", connection, write->data + sent, write->size - sent)
                                   : Py_BuildValue("On", connection, sent);
    int status = pair ? PyList_Append(shorts, pair) : -1;
    Py_XDECREF(pair);
    return status;
}

static PyObject *send_with(Sender sender, PyObject *args) {
    PyObject *connections, *data;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &connections, &data)) return NULL;
    Py_ssize_t total = PyTuple_GET_SIZE(connections);
    int one_each = PyTuple_Check(data) && PyTuple_GET_SIZE(data) == total;
    PyObject *shorts = PyList_New(0);

    for (Py_ssize_t at = 0; shorts && at < total;) {
        Write writes[BATCH];
        int count = 0, status = 0;
        for (size_t sealed = 0; !status && count < BATCH && at + count < total && sealed < MAX_SEALED; count++) {
            if (at + count + AHEAD < total) { /* A large audience is never in the cache. */
                char *later = (char *)PyTuple_GET_ITEM(connections, at + count + AHEAD);
                __builtin_prefetch(later), __builtin_prefetch(later + 64), __builtin_prefetch(later + 120);
            }
            PyObject *own = one_each ? PyTuple_GET_ITEM(data, at + count) : data;
            status = describe(&writes[count], PyTuple_GET_ITEM(connections, at + count), own);
            if (writes[count].sealed) sealed += writes[count].size;
        }
        if (!status) {
            Py_BEGIN_ALLOW_THREADS
            (count > 1 ? sender : send_by_loop)(writes, count); /* A ring gains nothing on one write. */
            Py_END_ALLOW_THREADS
        }
        for (int i = 0; i < count; i++, at++) {
            if (!status) status = add_if_short(shorts, &writes[i], PyTuple_GET_ITEM(connections, at));
            if (writes[i].sealed) PyMem_Free(writes[i].sealed);
        }
        if (status) Py_CLEAR(shorts);
    }
    return shorts;
}

static PyObject *open_one(PyObject *module, PyObject *args) {
    PyObject *state, *record;
    Keys *keys;
    if (!PyArg_ParseTuple(args, "OS", &state, &record) || !(keys = keys_in(state))) return NULL;
    uint8_t data[MAX_PLAINTEXT + 1];
    size_t size = open_data(keys, (uint8_t *)PyBytes_AS_STRING(record), PyBytes_GET_SIZE(record), data);
    return PyBytes_FromStringAndSize((char *)data, size);
}

static PyObject *load(PyObject *module, PyObject *args) {
    const char *path;
    return PyArg_ParseTuple(args, "z", &path) ? PyBool_FromLong(load_ciphers(path)) : NULL;
}

static PyObject *by_loop(PyObject *module, PyObject *args) { return send_with(send_by_loop, args); }

static PyObject *by_ring(PyObject *module, PyObject *args) {
#ifdef IORING_SETUP_DEFER_TASKRUN
    if (ring.fd >= 0 || ring_open() == 0) return send_with(send_by_ring, args);
#else
    errno = ENOSYS;
#endif
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyMethodDef methods[] = {
    {"by_loop", by_loop, METH_VARARGS, "One send() for each connection."},
    {"by_ring", by_ring, METH_VARARGS, "Through io_uring, from one thread. Raises OSError where it is refused."},
    {"open_one", open_one, METH_VARARGS, "The data of exactly one good record; else empty, with the keys unchanged."},
    {"load_ciphers", load, METH_VARARGS, "From a library that links libcrypto. Returns whether it could."},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_send", .m_methods = methods};

PyMODINIT_FUNC PyInit__send(void) {
    direct_name = PyUnicode_InternFromString("direct");
    keys_name = PyUnicode_InternFromString("keys");
    return direct_name && keys_name ? PyModule_Create(&definition) : NULL;
}
