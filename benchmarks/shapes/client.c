/* Subscribes, publishes, and counts what each subscriber gets, faster than Python could. client.py drives it.
 *
 * Standard input starts with the plan: a line of numbers, which read_plan names; a line "KEY SECRET NAME" for
 * each channel; and each signed request after a line with its size. Request N holds the events from N * batch
 * on, event E goes to channel E % channels, and its data starts with "~N-".
 *
 * It prints "ready" once all have subscribed, and starts at the next byte of input. It then prints its
 * counts as JSON, and holds the connections until the input ends. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 20, MESSAGE_MAX = 65 * 1024, EVENT_MARK = '~' };
enum { TEXT = 0x81, CLOSE = 0x88, PING = 0x89, PONG = 0x8a };
enum way { KEEP_ALIVE, NEW_CONNECTION, BODY_APART, CLIENT_EVENT }; /* As in client.py. */
enum state { UPGRADING, READING_FRAMES, FREE_TO_PUBLISH, HEAD_SENT, AWAITING_ANSWER };

struct channel {
    char key[64], secret[64], name[64];
    long audience, events;
};

struct request {
    char *bytes;
    size_t size;
    double sent_at;
    long undelivered; /* It is sent again only once this is 0, so that a delivery has one sent_at. */
};

struct peer {
    int fd, securing;
    SSL *tls;
    enum state state;
    struct channel *channel; /* A subscriber's. */
    struct request *request; /* A publisher's latest. */
    long events;
    size_t unread_size;
    char *unread;
};

static int port, publish_port, subscriber_count, channel_count, publisher_count, request_count;
static int joining, batch, way, epoll;
static double rate, seconds, read_at;
static SSL_CTX *tls;
static struct channel *channels;
static struct request *requests;
static struct peer *subscribers, *publishers;
static long joined, unannounced, sent, answered, refused, deliveries, owed;

/* A delay's bucket is the top half of its bits as a float: steps of under 1%, at the cost of a shift. */
union delay { float seconds; uint32_t bits; };
static long delays[1 << 16];

static _Noreturn void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    exit(1);
}

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double now(void) { return seconds_on(CLOCK_MONOTONIC); }

static double percentile_ms(double share) {
    uint32_t bucket = 0;
    for (long seen = 0; (seen += delays[bucket]) < share * deliveries;) bucket++;
    return (union delay){.bits = bucket << 16}.seconds * 1000;
}

static void write_all(struct peer *peer, const char *bytes, int size) {
    if ((tls ? SSL_write(peer->tls, bytes, size) : send(peer->fd, bytes, size, 0)) != size) fail("send: %m");
}

/* The mask is zero, so the payload goes as it is. */
static void write_frame(struct peer *peer, int first_byte, const char *payload, size_t size) {
    char frame[8 + 1024] = {first_byte, 0x80 | (size < 126 ? size : 126)};
    if (size > 1024) fail("a frame of %zu bytes is too long for this client", size);
    if (size >= 126) frame[2] = size >> 8, frame[3] = size;
    size_t start = size < 126 ? 6 : 8;
    memcpy(frame + start, payload, size);
    write_all(peer, frame, start + size);
}

/* Takes TLS's handshake as far as it will go. Once that is done, a subscriber asks for its WebSocket. */
static void greet(struct peer *peer) {
    int result = tls ? SSL_connect(peer->tls) : 1;
    peer->securing = result != 1;
    if (peer->securing && SSL_get_error(peer->tls, result) != SSL_ERROR_WANT_READ) fail("TLS's handshake failed");
    if (peer->securing || peer->state != UPGRADING) return;
    char head[512];
    write_all(peer, head,
              sprintf(head,
                      "GET /app/%s?protocol=7 HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\n"
                      "Upgrade: websocket\r\nSec-WebSocket-Key: a2VlcHdpcmUtc2hhcGVzIQ==\r\n"
                      "Sec-WebSocket-Version: 13\r\n\r\n", peer->channel->key));
}

static void open_peer(struct peer *peer, int port, enum state state) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    peer->state = state;
    peer->fd = socket(AF_INET, SOCK_STREAM, 0);
    if (peer->fd < 0 || connect(peer->fd, (struct sockaddr *)&address, sizeof address)) fail("connect: %m");
    fcntl(peer->fd, F_SETFL, O_NONBLOCK);
    setsockopt(peer->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* Or closed connections would hold every port in TIME_WAIT within seconds. */
    setsockopt(peer->fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    struct epoll_event interest = {.events = EPOLLIN, .data.ptr = peer};
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, peer->fd, &interest)) fail("epoll_ctl: %m");
    if (tls) SSL_set_fd(peer->tls = SSL_new(tls), peer->fd);
    greet(peer);
}

static void reopen_publisher(struct peer *peer) {
    shutdown(peer->fd, SHUT_WR); /* The server reads an orderly end, ahead of the reset. */
    close(peer->fd);
    SSL_free(peer->tls);
    open_peer(peer, publish_port, FREE_TO_PUBLISH);
}

static int starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static void subscribe(struct peer *peer, const char *greeting) {
    struct channel *channel = peer->channel;
    char frame[1024], text[256], id[64];
    char *end = frame + sprintf(frame, "{\"event\":\"pusher:subscribe\",\"data\":{\"channel\":\"%s\"", channel->name);
    int is_presence = starts_with(channel->name, "presence-");
    if (is_presence || starts_with(channel->name, "private-")) {
        const char *field = strstr(greeting, "socket_id");
        if (!field || sscanf(field, "%*[^0-9]%63[0-9.]", id) != 1) fail("no socket_id in %s", greeting);
        int size = sprintf(text, "%s:%s", id, channel->name);
        if (is_presence) {
            long user = peer - subscribers;
            size += sprintf(text + size, ":{\"user_id\":\"%ld\",\"user_info\":{\"name\":\"User %ld\"}}", user, user);
            end = stpcpy(end, ",\"channel_data\":\"");
            for (char *at = strchr(text, '{'); *at; *end++ = *at++)
                if (*at == '"') *end++ = '\\';
            *end++ = '"';
        }
        unsigned char digest[32];
        HMAC(EVP_sha256(), channel->secret, strlen(channel->secret), (unsigned char *)text, size, digest, NULL);
        end += sprintf(end, ",\"auth\":\"%s:", channel->key);
        for (int i = 0; i < 32; i++) end += sprintf(end, "%02x", digest[i]);
        *end++ = '"';
    }
    write_frame(peer, TEXT, frame, stpcpy(end, "}}") - frame);
}

static void on_other_frame(struct peer *peer, int first_byte, const char *payload, size_t size) {
    char *text = strndup(payload, size);
    if (first_byte == PING) {
        write_frame(peer, PONG, payload, size);
    } else if (first_byte == CLOSE) {
        fail("the server closed a subscriber: %.*s", size > 2 ? (int)size - 2 : 0, payload + 2);
    } else if (strstr(text, "pusher_internal:member_added")) {
        unannounced--;
    } else if (strstr(text, "pusher:connection_established")) {
        subscribe(peer, text);
    } else if (strstr(text, "pusher_internal:subscription_succeeded")) {
        if (starts_with(peer->channel->name, "presence-")) unannounced += peer->channel->audience;
        peer->channel->audience++;
        joined++;
    } else if (strstr(text, "pusher:ping")) {
        const char *pong = "{\"event\":\"pusher:pong\",\"data\":{}}";
        write_frame(peer, TEXT, pong, strlen(pong));
    } else {
        fail("unexpected frame: %s", text);
    }
    free(text);
}

static void on_event(struct peer *peer, const char *digit) {
    size_t number = 0;
    while (*digit >= '0' && *digit <= '9') number = number * 10 + *digit++ - '0';
    if (number >= (size_t)request_count) fail("an event came that was never published");
    delays[(union delay){.seconds = read_at - requests[number].sent_at}.bits >> 16]++;
    requests[number].undelivered--;
    peer->events++;
    deliveries++;
}

/* `sign` is 1 as a request goes, and -1 if it is refused. */
static void expect(struct request *request, int sign) {
    for (int i = 0; i < batch; i++) {
        struct channel *channel = &channels[((request - requests) * batch + i) % channel_count];
        long receivers = channel->audience - (way == CLIENT_EVENT);
        channel->events += sign;
        request->undelivered += sign * receivers;
        owed += sign * receivers;
    }
}

/* Each take_ function consumes one thing and returns its size, or 0 if it has not all come. */
static size_t take_frame(struct peer *peer, const char *bytes, size_t available) {
    const unsigned char *head = (const unsigned char *)bytes;
    if (available < 2 || (head[1] == 126 && available < 4)) return 0;
    if (head[1] > 126) fail("a frame is masked, or longer than anything that was published");
    size_t start = head[1] == 126 ? 4 : 2, size = head[1] == 126 ? head[2] * 256u + head[3] : head[1];
    if (available < start + size) return 0;
    const char *mark = head[0] == TEXT ? memchr(bytes + start, EVENT_MARK, size) : NULL;
    if (mark) on_event(peer, mark + 1);
    else on_other_frame(peer, head[0], bytes + start, size);
    return start + size;
}

static size_t take_response(struct peer *peer, const char *bytes, size_t available) {
    const char *body = strstr(bytes, "\r\n\r\n");
    if (!body) return 0;
    size_t size = body + 4 - bytes;
    int status = atoi(bytes + strlen("HTTP/1.1"));
    if (peer->state == UPGRADING) {
        if (status != 101) fail("the handshake was refused: %s", bytes);
        peer->state = READING_FRAMES;
        return size;
    }
    const char *length = strcasestr(bytes, "\r\ncontent-length:");
    if (!length || peer->state != AWAITING_ANSWER) fail("unexpected answer: %s", bytes);
    size += atol(length + strlen("\r\ncontent-length:"));
    if (available < size) return 0;
    if (status != 200) {
        expect(peer->request, -1);
        if (!refused++) fprintf(stderr, "a publish was refused with %d: %s\n", status, body + 4);
    }
    answered++;
    peer->state = FREE_TO_PUBLISH;
    /* Sockudo says "close" in every answer. */
    if (way == NEW_CONNECTION || strcasestr(bytes, "\r\nconnection: close")) reopen_publisher(peer);
    return size;
}

static void read_peer(struct peer *peer) {
    static char buffer[512 * 1024];
    if (peer->securing) greet(peer);
    if (peer->securing) return;
    do {
        size_t size = peer->unread_size, room = sizeof buffer - size - 1, at = 0, taken;
        int fresh = tls ? SSL_read(peer->tls, buffer + size, room) : recv(peer->fd, buffer + size, room, 0);
        if (fresh < 0 && (tls ? SSL_get_error(peer->tls, fresh) == SSL_ERROR_WANT_READ : errno == EAGAIN)) return;
        if (fresh <= 0) fail("the server closed a connection");
        read_at = now();
        if (size) memcpy(buffer, peer->unread, size);
        size += fresh;
        buffer[size] = 0;
        do {
            taken = (peer->state == READING_FRAMES ? take_frame : take_response)(peer, buffer + at, size - at);
            at += taken;
        } while (taken && at < size);
        peer->unread_size = size -= at;
        if (size > MESSAGE_MAX) fail("a message is longer than %d bytes", MESSAGE_MAX);
        if (size) memcpy(peer->unread = realloc(peer->unread, size), buffer + at, size);
    } while (tls && SSL_has_pending(peer->tls));
}

/* Waits for input until `moment`, and at most 10 ms. */
static void read_what_is_ready(double moment) {
    static struct epoll_event events[1024];
    double wait = moment - now();
    struct timespec timeout = {0, wait < 0 ? 0 : wait > 0.01 ? 1e7 : wait * 1e9};
    int count = epoll_pwait2(epoll, events, 1024, &timeout, NULL);
    if (count < 0 && errno != EINTR) fail("epoll_pwait2: %m");
    for (int i = 0; i < count; i++) read_peer(events[i].data.ptr);
}

static void join_all(void) {
    double deadline = now() + PATIENCE_SECONDS;
    for (int opened = 0; joined < subscriber_count || unannounced; read_what_is_ready(deadline)) {
        if (now() > deadline) fail("%ld subscribers joined, and %ld member_added are missing", joined, unannounced);
        for (; opened < subscriber_count && opened < joined + joining; opened++) {
            subscribers[opened].channel = &channels[opened % channel_count];
            open_peer(&subscribers[opened], port, UPGRADING);
            deadline = now() + PATIENCE_SECONDS;
        }
    }
}

/* Sends the next request, or the next half of one. Returns 0 if this publisher cannot yet. */
static int publish(struct peer *peer, double due) {
    struct request *request = &requests[sent % request_count];
    if (peer->state == HEAD_SENT) {
        const char *body = strstr(peer->request->bytes, "\r\n\r\n") + 4;
        write_all(peer, body, strlen(body));
        peer->state = AWAITING_ANSWER;
        return 1;
    }
    if (peer->state != FREE_TO_PUBLISH || peer->securing || request->undelivered > 0) return 0;
    /* A client event has no answer, so its delivery is what frees a publisher. */
    if (way == CLIENT_EVENT && peer->request && peer->request->undelivered > 0) return 0;
    peer->request = request;
    request->sent_at = due;
    expect(request, 1);
    sent++;
    if (way == CLIENT_EVENT) {
        struct peer *sender = &subscribers[(request - requests) % channel_count];
        write_frame(sender, TEXT, request->bytes, request->size);
        sender->events++; /* It is owed none of its own. */
        answered++;
    } else if (way == BODY_APART) {
        write_all(peer, request->bytes, strstr(request->bytes, "\r\n\r\n") + 4 - request->bytes);
        peer->state = HEAD_SENT;
    } else {
        write_all(peer, request->bytes, request->size);
        peer->state = AWAITING_ANSWER;
    }
    return 1;
}

/* At a rate, a delay counts from when the request was due, however late it left. */
static void publish_until(double end) {
    double due = now(), interval = rate ? 1 / rate / (way == BODY_APART ? 2 : 1) : 0;
    for (double moment; (moment = now()) < end; read_what_is_ready(due > moment ? due : end))
        for (int i = 0; i < publisher_count && due <= moment; i++)
            if (publish(&publishers[i], rate ? due : now())) due += interval;
    for (int i = 0; i < publisher_count; i++)
        if (publishers[i].state == HEAD_SENT) publish(&publishers[i], end);
}

static void read_plan(void) {
    int secure;
    if (scanf("%d %d %d %d %d %d %d %d %d %d %lf %lf", &port, &publish_port, &secure, &subscriber_count,
              &channel_count, &publisher_count, &request_count, &joining, &batch, &way, &rate, &seconds) != 12)
        fail("run this through client.py");
    subscribers = calloc(subscriber_count, sizeof *subscribers);
    publishers = calloc(publisher_count, sizeof *publishers);
    channels = calloc(channel_count, sizeof *channels);
    requests = calloc(request_count, sizeof *requests);
    for (struct channel *each = channels; each < channels + channel_count; each++)
        if (scanf("%63s %63s %63s", each->key, each->secret, each->name) != 3) fail("too few channels");
    for (struct request *each = requests; each < requests + request_count; each++)
        if (scanf("%zu%*c", &each->size) != 1 || !fread(each->bytes = calloc(each->size + 1, 1), each->size, 1, stdin))
            fail("too few requests");
    if (!secure) return;
    /* What browsers choose, whatever this machine's OpenSSL prefers. The certificate is not checked. */
    tls = SSL_CTX_new(TLS_client_method());
    SSL_CTX_set1_groups_list(tls, "X25519:P-256");
    SSL_CTX_set_ciphersuites(tls, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_read_ahead(tls, 1);
}

int main(void) {
    signal(SIGPIPE, SIG_IGN);
    prctl(PR_SET_TIMERSLACK, 1); /* Oversleeping would count as the server's delay. */
    epoll = epoll_create1(0);
    read_plan();
    join_all();
    puts("ready");
    fflush(stdout);
    if (getchar() == EOF) return 0;

    for (int i = 0; i < publisher_count; i++) open_peer(&publishers[i], publish_port, FREE_TO_PUBLISH);
    double start = now(), cpu_at_start = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    publish_until(start + seconds);
    for (double deadline = now() + PATIENCE_SECONDS; (answered < sent || deliveries < owed) && now() < deadline;)
        read_what_is_ready(deadline);
    double elapsed = now() - start, cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu_at_start;

    long miscounted = 0;
    for (int i = 0; i < subscriber_count; i++) miscounted += labs(subscribers[i].events - subscribers[i].channel->events);
    for (int i = 0; i < request_count; i++) miscounted += labs(requests[i].undelivered);
    printf("{\"seconds\":%f,\"cpu_seconds\":%f,\"published\":%ld,\"failed\":%ld,\"deliveries\":%ld,"
           "\"miscounted\":%ld,\"p50_ms\":%f,\"p99_ms\":%f}\n",
           elapsed, cpu, answered - refused, refused + sent - answered, deliveries, miscounted, percentile_ms(0.5),
           percentile_ms(0.99));
    fflush(stdout);
    while (getchar() != EOF) {}
    return 0;
}
