/* twins.py says what each of these functions does.
 *
 * The hashes come from the libcrypto that Python's hashlib uses, so building needs no headers. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

enum { MAX_NAME = 200, MAX_HEADERS = 40, BLOCK = 64, SHA256_SIZE = 32, MD5_SIZE = 16 };

/* Reading. Only these functions move a cursor, and none past its end. */

typedef struct {
    const char *at, *end;
} Span;

static Py_ssize_t size_of(Span span) { return span.end - span.at; }
static PyObject *as_bytes(Span span) { return PyBytes_FromStringAndSize(span.at, size_of(span)); }
static PyObject *as_text(Span span) { return PyUnicode_DecodeASCII(span.at, size_of(span), NULL); }

static int skip(Span *cursor, const char *text, Py_ssize_t size) {
    if (size_of(*cursor) < size || memcmp(cursor->at, text, size)) return 0;
    cursor->at += size;
    return 1;
}
#define SKIP(cursor, literal) skip(cursor, literal, sizeof literal - 1)

static int is_digit(char c) { return Py_ISDIGIT(c); }
static int is_hex(char c) { return Py_ISDIGIT(c) | (c >= 'a' && c <= 'f'); }
static int is_token(char c) { return Py_ISALNUM(c) || c == '-'; }
static int is_unreserved(char c) { return is_token(c) || c == '_' || c == '.' || c == '~'; }
static int is_printable(char c) { return c >= ' ' && c <= '~'; }
static int is_visible(char c) { return c > ' ' && c <= '~'; }

/* Takes the longest run of allowed characters. Returns whether its size is within the bounds. */
static inline int take(Span *cursor, Span *run, int (*allowed)(char), Py_ssize_t least, Py_ssize_t most) {
    run->at = cursor->at;
    while (cursor->at < cursor->end && allowed(*cursor->at)) cursor->at++;
    run->end = cursor->at;
    return size_of(*run) >= least && size_of(*run) <= most;
}

static int bytes_argument(PyObject *given, Span *span) {
    if (!PyBytes_Check(given)) return PyErr_SetString(PyExc_TypeError, "expected bytes"), 0;
    span->at = PyBytes_AS_STRING(given), span->end = span->at + PyBytes_GET_SIZE(given);
    return 1;
}

static int has_arguments(Py_ssize_t count, Py_ssize_t wanted) {
    if (count != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return count == wanted;
}

/* Hashing. */

typedef struct {
    int (*init)(void *), (*update)(void *, const void *, size_t), (*final)(uint8_t *, void *);
} Hash;
static Hash md5, sha256;

static int load_hash(Hash *hash, void *library, const char *init, const char *update, const char *final) {
    return (hash->init = dlsym(library, init)) && (hash->update = dlsym(library, update)) &&
           (hash->final = dlsym(library, final));
}

static PyObject *load_hashes(PyObject *module, PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "z", &path)) return NULL;
    void *library = dlopen(path, RTLD_NOW);
    return PyBool_FromLong(library && load_hash(&md5, library, "MD5_Init", "MD5_Update", "MD5_Final") &&
                           load_hash(&sha256, library, "SHA256_Init", "SHA256_Update", "SHA256_Final"));
}

/* Of two pieces, one after the other. */
static int digest(const Hash *hash, const void *first, size_t first_size, const void *second, size_t second_size,
                  uint8_t *out) {
    uint64_t context[32]; /* OpenSSL's takes at most 112 bytes. */
    if (hash->final && hash->init(context) && hash->update(context, first, first_size) &&
        hash->update(context, second, second_size) && hash->final(out, context))
        return 1;
    return PyErr_SetString(PyExc_OSError, "libcrypto is not loaded, or failed to hash"), 0;
}

/* In a time that does not depend on where they differ. */
static int is_hex_of(Span hex, const uint8_t *raw, int size) {
    static const char digits[] = "0123456789abcdef";
    if (size_of(hex) != 2 * size) return 0;
    volatile int differences = 0;
    for (int i = 0; i < size; i++)
        differences |= (hex.at[2 * i] ^ digits[raw[i] >> 4]) | (hex.at[2 * i + 1] ^ digits[raw[i] & 15]);
    return !differences;
}

static PyObject *is_hmac(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Span text, signature;
    Py_ssize_t size;
    const char *secret;
    if (!has_arguments(count, 3) || !(secret = PyUnicode_AsUTF8AndSize(args[0], &size)) ||
        !bytes_argument(args[1], &text) || !bytes_argument(args[2], &signature))
        return NULL;
    uint8_t key[BLOCK] = {0}, inner[SHA256_SIZE], outer[SHA256_SIZE];
    if (size <= BLOCK) memcpy(key, secret, size);
    else if (!digest(&sha256, secret, size, "", 0, key)) return NULL;
    for (int i = 0; i < BLOCK; i++) key[i] ^= 0x36;
    if (!digest(&sha256, key, BLOCK, text.at, size_of(text), inner)) return NULL;
    for (int i = 0; i < BLOCK; i++) key[i] ^= 0x36 ^ 0x5c;
    if (!digest(&sha256, key, BLOCK, inner, SHA256_SIZE, outer)) return NULL;
    return PyBool_FromLong(is_hex_of(signature, outer, SHA256_SIZE));
}

/* HTTP. */

static PyObject *signed_text(Span path, Span key, Span fields) {
    static const char post[] = "POST\n", auth_key[] = "\nauth_key=", and[] = "&";
    Span pieces[] = {{post, post + 5}, path, {auth_key, auth_key + 10}, key, {and, and + 1}, fields};
    PyObject *text = PyBytes_FromStringAndSize(NULL, 16 + size_of(path) + size_of(key) + size_of(fields));
    char *out = text ? PyBytes_AS_STRING(text) : NULL;
    for (size_t i = 0; text && i < Py_ARRAY_LENGTH(pieces); out += size_of(pieces[i++]))
        memcpy(out, pieces[i].at, size_of(pieces[i]));
    return text;
}

static const char *find_empty_line(Span rest) {
    for (; (rest.at = memchr(rest.at, '\r', size_of(rest))); rest.at++)
        if (size_of(rest) >= 4 && !memcmp(rest.at, "\r\n\r\n", 4)) break;
    return rest.at;
}

static PyObject *parse_publish(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Span data, prefix, path, app_id, key, fields, stamp, given_md5, signature = {0};
    if (!has_arguments(count, 2) || !bytes_argument(args[0], &data) || !bytes_argument(args[1], &prefix)) return NULL;
    if (!SKIP(&data, "POST ")) Py_RETURN_NONE;
    skip(&data, prefix.at, size_of(prefix));
    path.at = data.at;
    if (!SKIP(&data, "/apps/") || !take(&data, &app_id, is_unreserved, 1, MAX_NAME)) Py_RETURN_NONE;
    int is_batch = SKIP(&data, "/batch_events");
    if (!is_batch && !SKIP(&data, "/events")) Py_RETURN_NONE;
    path.end = data.at;
    if (!SKIP(&data, "?auth_key=") || !take(&data, &key, is_unreserved, 1, MAX_NAME) || !SKIP(&data, "&"))
        Py_RETURN_NONE;
    int signature_is_early = SKIP(&data, "auth_signature=");
    if (signature_is_early && (!take(&data, &signature, is_hex, 64, 64) || !SKIP(&data, "&"))) Py_RETURN_NONE;
    fields.at = data.at;
    if (!SKIP(&data, "auth_timestamp=") || !take(&data, &stamp, is_digit, 10, 10) ||
        !SKIP(&data, "&auth_version=1.0&body_md5=") || !take(&data, &given_md5, is_hex, 32, 32))
        Py_RETURN_NONE;
    fields.end = data.at;
    if (!signature_is_early && (!SKIP(&data, "&auth_signature=") || !take(&data, &signature, is_hex, 64, 64)))
        Py_RETURN_NONE;
    if (!SKIP(&data, " ")) Py_RETURN_NONE;
    Span head = {data.at, find_empty_line(data)};
    if (!head.end) Py_RETURN_NONE;
    Span body = {head.end + 4, data.end};

    uint8_t body_md5[MD5_SIZE];
    if (!digest(&md5, body.at, size_of(body), "", 0, body_md5)) return NULL;
    long long seconds = 0;
    for (const char *c = stamp.at; c < stamp.end; c++) seconds = 10 * seconds + (*c - '0');
    return Py_BuildValue("NNLNNNNOO", as_text(app_id), as_text(key), seconds, signed_text(path, key, fields),
                         as_bytes(signature), as_bytes(head), as_bytes(body),
                         is_hex_of(given_md5, body_md5, MD5_SIZE) ? Py_True : Py_False, is_batch ? Py_True : Py_False);
}

static int add_header(PyObject *headers, Span name, Span value) {
    while (value.at < value.end && *value.at == ' ') value.at++;
    while (value.at < value.end && value.end[-1] == ' ') value.end--;
    PyObject *key = PyBytes_FromStringAndSize(NULL, size_of(name)), *text = key ? as_bytes(value) : NULL;
    for (Py_ssize_t i = 0; key && i < size_of(name); i++) PyBytes_AS_STRING(key)[i] = Py_TOLOWER(name.at[i]);
    int added = text && !PyDict_SetItem(headers, key, text);
    Py_XDECREF(key), Py_XDECREF(text);
    return added;
}

static PyObject *parse_get(PyObject *module, PyObject *given) {
    Span data, target, names[MAX_HEADERS], values[MAX_HEADERS];
    if (!bytes_argument(given, &data)) return NULL;
    if (!SKIP(&data, "GET ") || !take(&data, &target, is_visible, 1, PY_SSIZE_T_MAX) || *target.at != '/' ||
        !SKIP(&data, " HTTP/1.1\r\n"))
        Py_RETURN_NONE;
    int count = 0;
    for (; !SKIP(&data, "\r\n"); count++)
        if (count == MAX_HEADERS || !take(&data, &names[count], is_token, 1, PY_SSIZE_T_MAX) || !SKIP(&data, ":") ||
            !take(&data, &values[count], is_printable, 0, PY_SSIZE_T_MAX) || !SKIP(&data, "\r\n"))
            Py_RETURN_NONE;
    if (size_of(data)) Py_RETURN_NONE;

    PyObject *headers = PyDict_New();
    for (int i = 0; headers && i < count; i++)
        if (!add_header(headers, names[i], values[i])) Py_CLEAR(headers);
    if (!headers) return NULL;
    if (PyDict_GET_SIZE(headers) == count) return Py_BuildValue("NN", as_text(target), headers);
    Py_DECREF(headers);
    Py_RETURN_NONE;
}

/* WebSocket frames. */

static PyObject *parse_text_frame(PyObject *module, PyObject *given) {
    Span span;
    if (!bytes_argument(given, &span)) return NULL;
    const uint8_t *data = (const uint8_t *)span.at;
    if (size_of(span) < 6 || data[0] != 0x81 || data[1] < 0x80 || data[1] == 0xff) Py_RETURN_NONE;
    Py_ssize_t start = data[1] < 0xfe ? 6 : 8, size = start == 6 ? data[1] - 0x80 : data[2] << 8 | data[3];
    if (size_of(span) != start + size) Py_RETURN_NONE;
    PyObject *payload = PyBytes_FromStringAndSize(NULL, size);
    for (Py_ssize_t i = 0; payload && i < size; i++)
        PyBytes_AS_STRING(payload)[i] = data[start + i] ^ data[start - 4 + (i & 3)];
    return payload;
}

static PyObject *text_frame(PyObject *module, PyObject *given) {
    Span payload;
    if (!bytes_argument(given, &payload)) return NULL;
    uint64_t size = size_of(payload);
    int length_size = size < 126 ? 0 : size < 65536 ? 2 : 8;
    PyObject *frame = PyBytes_FromStringAndSize(NULL, 2 + length_size + size);
    if (!frame) return NULL;
    uint8_t *out = (uint8_t *)PyBytes_AS_STRING(frame);
    *out++ = 0x81;
    *out++ = length_size == 0 ? size : length_size == 2 ? 126 : 127;
    while (length_size--) *out++ = size >> 8 * length_size;
    memcpy(out, payload.at, size);
    return frame;
}

static PyMethodDef methods[] = {
    {"load_hashes", load_hashes, METH_VARARGS, "From a library that links libcrypto. Returns whether it could."},
    {"is_hmac", (PyCFunction)(void (*)(void))is_hmac, METH_FASTCALL, NULL},
    {"parse_publish", (PyCFunction)(void (*)(void))parse_publish, METH_FASTCALL, NULL},
    {"parse_get", parse_get, METH_O, NULL},
    {"parse_text_frame", parse_text_frame, METH_O, NULL},
    {"text_frame", text_frame, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_methods = methods};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModule_Create(&definition); }
