/* Subscribes, publishes, and counts what each subscriber gets, faster than Python could. client.py drives it.
 *
 *   client PORT PUBLISH_PORT KEY PREFIX SUBSCRIBERS CHANNELS PUBLISHERS RATE SECONDS REQUEST_SIZE REQUESTS
 *
 * Standard input starts with the signed requests, all of one size; request N goes to channel N % CHANNELS.
 * It prints "ready" once all have subscribed, and starts at the next byte of input. It then prints its
 * counts as JSON, and holds the connections until the input ends. RATE 0 means flat out. */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { JOINING_AT_ONCE = 100, PATIENCE_SECONDS = 20, UNREAD_MAX = 1024, EVENT_MARK = '~' };
enum { TEXT = 0x81, CLOSE = 0x88, PING = 0x89, PONG = 0x8a };
enum state { UPGRADING, READING_FRAMES, FREE_TO_PUBLISH, AWAITING_ANSWER };

struct peer {
    int fd, channel;
    enum state state;
    long events;
    size_t unread_size;
    char unread[UNREAD_MAX];
};

static const char *prefix;
static int publish_port, epoll;
static long joined, answered, refused, deliveries, owed, *accepted, *audience;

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

static void write_all(struct peer *peer, const char *bytes, size_t size) {
    if (send(peer->fd, bytes, size, MSG_NOSIGNAL) != (ssize_t)size) fail("send: %m");
}

/* The mask is zero, so the payload goes as it is. */
static void write_frame(struct peer *peer, int first_byte, const char *payload, size_t size) {
    char frame[6 + 125] = {first_byte, 0x80 | size};
    if (size > 125) fail("a frame of %zu bytes is too long for this client", size);
    memcpy(frame + 6, payload, size);
    write_all(peer, frame, 6 + size);
}

static void open_peer(struct peer *peer, int port, enum state state) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    peer->state = state;
    peer->fd = socket(AF_INET, SOCK_STREAM, 0);
    if (peer->fd < 0 || connect(peer->fd, (struct sockaddr *)&address, sizeof address)) fail("connect: %m");
    setsockopt(peer->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    struct epoll_event interest = {.events = EPOLLIN, .data.ptr = peer};
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, peer->fd, &interest)) fail("epoll_ctl: %m");
}

static void on_other_frame(struct peer *peer, int first_byte, const char *payload, size_t size) {
    char *text = strndup(payload, size), reply[256];
    if (first_byte == PING) {
        write_frame(peer, PONG, payload, size);
    } else if (first_byte == CLOSE) {
        fail("the server closed a subscriber: %.*s", size > 2 ? (int)size - 2 : 0, payload + 2);
    } else if (strstr(text, "pusher:connection_established")) {
        const char *format = "{\"event\":\"pusher:subscribe\",\"data\":{\"channel\":\"%s%05d\"}}";
        write_frame(peer, TEXT, reply, snprintf(reply, sizeof reply, format, prefix, peer->channel));
    } else if (strstr(text, "pusher_internal:subscription_succeeded")) {
        joined++;
        audience[peer->channel]++;
    } else if (strstr(text, "pusher:ping")) {
        write_frame(peer, TEXT, reply, sprintf(reply, "{\"event\":\"pusher:pong\",\"data\":{}}"));
    } else {
        fail("unexpected frame: %s", text);
    }
    free(text);
}

/* Each take_ function consumes one thing and returns its size, or 0 if it has not all come. */
static size_t take_frame(struct peer *peer, const char *bytes, size_t available) {
    const unsigned char *head = (const unsigned char *)bytes;
    if (available < 2 || (head[1] == 126 && available < 4)) return 0;
    if (head[1] > 126) fail("a frame is masked, or longer than anything that was published");
    size_t start = head[1] == 126 ? 4 : 2, size = head[1] == 126 ? head[2] * 256u + head[3] : head[1];
    if (available < start + size) return 0;
    if (head[0] == TEXT && memchr(bytes + start, EVENT_MARK, size)) {
        peer->events++;
        deliveries++;
    } else {
        on_other_frame(peer, head[0], bytes + start, size);
    }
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
    if (status == 200) {
        accepted[peer->channel]++;
        owed += audience[peer->channel];
    } else if (!refused++) {
        fprintf(stderr, "a publish was refused with %d: %s\n", status, body + 4);
    }
    answered++;
    peer->state = FREE_TO_PUBLISH;
    if (strcasestr(bytes, "\r\nconnection: close")) { /* Sockudo says so in every answer. */
        close(peer->fd);
        open_peer(peer, publish_port, FREE_TO_PUBLISH);
    }
    return size;
}

static void read_peer(struct peer *peer) {
    static char buffer[512 * 1024];
    size_t size = peer->unread_size, at = 0, taken;
    memcpy(buffer, peer->unread, size);
    ssize_t fresh = recv(peer->fd, buffer + size, sizeof buffer - size - 1, MSG_DONTWAIT);
    if (fresh < 0 && errno == EAGAIN) return;
    if (fresh <= 0) fail("the server closed a connection");
    size += fresh;
    buffer[size] = 0;
    do {
        taken = (peer->state == READING_FRAMES ? take_frame : take_response)(peer, buffer + at, size - at);
        at += taken;
    } while (taken && at < size);
    peer->unread_size = size - at;
    if (peer->unread_size > UNREAD_MAX) fail("a message is longer than %d bytes", UNREAD_MAX);
    memcpy(peer->unread, buffer + at, peer->unread_size);
}

static void read_what_is_ready(void) {
    static struct epoll_event events[1024];
    int count = epoll_wait(epoll, events, 1024, 1);
    for (int i = 0; i < count; i++) read_peer(events[i].data.ptr);
}

static void wait_until_joined(long count) {
    for (double deadline = now() + PATIENCE_SECONDS; joined < count; read_what_is_ready())
        if (now() > deadline) fail("only %ld subscribers joined", joined);
}

int main(int argc, char **argv) {
    if (argc != 12) fail("run this through client.py");
    int port = atoi(argv[1]);
    publish_port = atoi(argv[2]);
    const char *key = argv[3];
    prefix = argv[4];
    int subscriber_count = atoi(argv[5]), channel_count = atoi(argv[6]), publisher_count = atoi(argv[7]);
    double rate = atof(argv[8]), seconds = atof(argv[9]);
    size_t request_size = atol(argv[10]), request_count = atol(argv[11]);

    char *requests = malloc(request_size * request_count), handshake[512];
    struct peer *subscribers = calloc(subscriber_count, sizeof(struct peer));
    struct peer *publishers = calloc(publisher_count, sizeof(struct peer));
    accepted = calloc(channel_count, sizeof(long));
    audience = calloc(channel_count, sizeof(long));
    if (fread(requests, request_size, request_count, stdin) != request_count) fail("too few requests");
    epoll = epoll_create1(0);

    snprintf(handshake, sizeof handshake,
             "GET /app/%.100s?protocol=7 HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\n"
             "Upgrade: websocket\r\nSec-WebSocket-Key: a2VlcHdpcmUtc2hhcGVzIQ==\r\n"
             "Sec-WebSocket-Version: 13\r\n\r\n", key);
    for (int i = 0; i < subscriber_count; i++) {
        wait_until_joined(i - JOINING_AT_ONCE);
        subscribers[i].channel = i % channel_count;
        open_peer(&subscribers[i], port, UPGRADING);
        write_all(&subscribers[i], handshake, strlen(handshake));
    }
    wait_until_joined(subscriber_count);
    puts("ready");
    fflush(stdout);
    if (getchar() == EOF) return 0;

    for (int i = 0; i < publisher_count; i++) open_peer(&publishers[i], publish_port, FREE_TO_PUBLISH);
    long sent = 0;
    double start = now(), cpu_at_start = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    for (double elapsed; (elapsed = now() - start) < seconds; read_what_is_ready()) {
        for (struct peer *peer = publishers; peer < publishers + publisher_count; peer++) {
            if (peer->state != FREE_TO_PUBLISH || (rate && sent > elapsed * rate)) continue;
            size_t request = sent++ % request_count;
            peer->channel = request % channel_count;
            peer->state = AWAITING_ANSWER;
            write_all(peer, requests + request * request_size, request_size);
        }
    }
    while ((answered < sent || deliveries < owed) && now() - start < seconds + PATIENCE_SECONDS)
        read_what_is_ready();
    double elapsed = now() - start, cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu_at_start;

    long miscounted = 0;
    for (int i = 0; i < subscriber_count; i++)
        miscounted += labs(subscribers[i].events - accepted[subscribers[i].channel]);
    printf("{\"seconds\":%f,\"cpu_seconds\":%f,\"published\":%ld,\"failed\":%ld,\"deliveries\":%ld,"
           "\"miscounted\":%ld}\n",
           elapsed, cpu, answered - refused, refused + sent - answered, deliveries, miscounted);
    fflush(stdout);
    while (getchar() != EOF) {}
    return 0;
}
