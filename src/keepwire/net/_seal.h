/* The two hot cases of tls/record_layer.py, which defines the keys: sealing data, and opening one record of it.
 *
 * The ciphers come from the libcrypto that Python's own ssl module uses, so building needs no headers.
 * Everything here runs with the GIL. */
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

enum { CIPHERS = 3, CHACHA = 3, HEADER = 5, TAG = 16, EXPLICIT_NONCE = 8, DATA = 23, GET_TAG = 0x10, SET_TAG = 0x11 };
enum { MAX_PLAINTEXT = 16384 };

typedef struct {
    uint8_t counter[8], limit[8], cipher, is_12, max_plaintext[2], iv[12], key[32];
    uint8_t read_counter[8], idle_records, peer_closed, update_seen, read_iv[12], read_key[32];
} Keys;

static struct {
    void *(*new_context)(void);
    int (*init)(void *, const void *, void *, const uint8_t *, const uint8_t *, int encrypting);
    int (*update)(void *, uint8_t *, int *, const uint8_t *, int);
    int (*final)(void *, uint8_t *, int *);
    int (*control)(void *, int, int, void *);
    void *contexts[CIPHERS + 1]; /* Each keeps its cipher, and gets a key for every record. */
} evp;

static int load_ciphers(const char *path) {
    static const char *names[] = {NULL, "EVP_aes_128_gcm", "EVP_aes_256_gcm", "EVP_chacha20_poly1305"};
    void *library = dlopen(path, RTLD_NOW);
    if (!library || !(evp.new_context = dlsym(library, "EVP_CIPHER_CTX_new")) ||
        !(evp.init = dlsym(library, "EVP_CipherInit_ex")) || !(evp.update = dlsym(library, "EVP_CipherUpdate")) ||
        !(evp.final = dlsym(library, "EVP_CipherFinal_ex")) || !(evp.control = dlsym(library, "EVP_CIPHER_CTX_ctrl")))
        return 0;
    for (int i = 1; i <= CIPHERS; i++) {
        if (evp.contexts[i]) continue;
        const void *(*cipher)(void) = dlsym(library, names[i]);
        void *context = cipher ? evp.new_context() : NULL;
        if (!context || !evp.init(context, cipher(), NULL, NULL, NULL, 1)) return 0;
        evp.contexts[i] = context;
    }
    return 1;
}

static uint64_t get_number(const uint8_t *bytes, int size) {
    uint64_t number = 0;
    for (int i = 0; i < size; i++) number = number << 8 | bytes[i];
    return number;
}

static void put_number(uint8_t *bytes, int size, uint64_t number) {
    for (int i = size - 1; i >= 0; i--, number >>= 8) bytes[i] = (uint8_t)number;
}

static void put_header(uint8_t *bytes, size_t size) {
    bytes[0] = DATA, bytes[1] = bytes[2] = 3;
    put_number(bytes + 3, 2, size);
}

static size_t explicit_size(const Keys *keys) { return keys->is_12 && keys->cipher != CHACHA ? EXPLICIT_NONCE : 0; }

/* The size of `size` bytes once sealed, or 0 if Python must do it: the key is due, or we have no cipher. */
static size_t sealed_size(const Keys *keys, size_t size) {
    size_t most = get_number(keys->max_plaintext, 2);
    if (!most || keys->cipher > CIPHERS || !evp.contexts[keys->cipher]) return 0;
    size_t records = (size + most - 1) / most;
    if (get_number(keys->counter, 8) + records > get_number(keys->limit, 8)) return 0;
    return size + records * (HEADER + explicit_size(keys) + !keys->is_12 + TAG);
}

/* Fills `out` with `sealed_size` bytes. Returns 0 on failure, when the numbers are spent all the same. */
static int seal(Keys *keys, const uint8_t *data, size_t size, uint8_t *out) {
    void *context = evp.contexts[keys->cipher];
    size_t most = get_number(keys->max_plaintext, 2), explicit = explicit_size(keys);
    for (size_t at = 0; at < size; at += most) {
        size_t part = Py_MIN(most, size - at), content = part + !keys->is_12;
        uint8_t nonce[12], covered[8 + HEADER], *body = out + HEADER + explicit;
        int ignored;
        memcpy(nonce, keys->iv, 12);
        for (int i = 0; i < 8; i++) nonce[4 + i] ^= covered[i] = keys->counter[i];
        put_number(keys->counter, 8, get_number(keys->counter, 8) + 1);

        put_header(out, explicit + content + TAG);
        put_header(covered + 8, part);
        memcpy(out + HEADER, nonce + 4, explicit);
        memcpy(body, data + at, part);
        if (!keys->is_12) body[part] = DATA;
        if (!evp.init(context, NULL, NULL, keys->key, nonce, 1) ||
            !evp.update(context, NULL, &ignored, keys->is_12 ? covered : out, keys->is_12 ? 8 + HEADER : HEADER) ||
            !evp.update(context, body, &ignored, body, (int)content) || !evp.final(context, body + content, &ignored) ||
            evp.control(context, GET_TAG, TAG, body + content) <= 0)
            return 0;
        out = body + content + TAG;
    }
    return 1;
}

/* The size of the data, if `record` is exactly one good record of data. `out` has room for MAX_PLAINTEXT + 1.
 * Otherwise 0, and nothing has changed: Python then reads the same bytes, and decides what they mean. */
static size_t open_data(Keys *keys, const uint8_t *record, size_t size, uint8_t *out) {
    size_t explicit = explicit_size(keys), overhead = HEADER + explicit + TAG;
    if (keys->cipher > CIPHERS || !evp.contexts[keys->cipher] || keys->peer_closed || keys->update_seen ||
        size <= overhead || size > overhead + MAX_PLAINTEXT + !keys->is_12)
        return 0;
    size_t content = size - overhead;
    void *context = evp.contexts[keys->cipher];
    uint8_t nonce[12], covered[8 + HEADER];
    const uint8_t *body = record + HEADER + explicit;
    int ignored;
    put_header(covered + 8, size - HEADER);
    if (memcmp(record, covered + 8, HEADER)) return 0;
    put_header(covered + 8, content);
    memcpy(nonce, keys->read_iv, 12);
    for (int i = 0; i < 8; i++) nonce[4 + i] ^= covered[i] = keys->read_counter[i];
    memcpy(nonce + 4, record + HEADER, explicit);
    if (!evp.init(context, NULL, NULL, keys->read_key, nonce, 0) ||
        evp.control(context, SET_TAG, TAG, (void *)(body + content)) <= 0 ||
        !evp.update(context, NULL, &ignored, keys->is_12 ? covered : record, keys->is_12 ? 8 + HEADER : HEADER) ||
        !evp.update(context, out, &ignored, body, (int)content) || evp.final(context, out + content, &ignored) <= 0)
        return 0;
    if (!keys->is_12 && (out[--content] != DATA || !content)) return 0;
    put_number(keys->read_counter, 8, get_number(keys->read_counter, 8) + 1);
    keys->idle_records = 0;
    return content;
}
