/* Receive datagrams in batches, and answer each from the address that it was sent to. None blocks.
 *
 * On a socket that is bound to every address, the kernel would pick a reply's source by its routes.
 * A device, or a NAT before it, drops a reply from another address than the one that it wrote to. */
#pragma once
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>

enum { BW_DATAGRAM_BYTES = 1 << 16, BW_DATAGRAMS_A_CALL = 32 };

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} bw_address;

/* Both ends of a sender's datagrams. What is unused is zero, so its bytes can be a key. */
typedef struct {
    bw_address peer;
    bw_address local; /* With no port. All zeroes where the system does not say. */
} bw_route;

typedef struct {
    bw_route route;
    size_t size;
    char data[BW_DATAGRAM_BYTES];
} bw_datagram;

typedef union {
    struct cmsghdr aligned;
    char bytes[128];
} bw_control;

#ifdef __linux__
typedef struct mmsghdr bw_message;
#else
typedef struct {
    struct msghdr msg_hdr;
    unsigned msg_len;
} bw_message;
#endif

static inline void bw_ask_for_local_addresses(int fd, int family) {
    int on = 1;
#ifdef IP_PKTINFO
    if (family == AF_INET)
        setsockopt(fd, IPPROTO_IP, IP_PKTINFO, &on, sizeof on);
#endif
#ifdef IPV6_RECVPKTINFO
    if (family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, &on, sizeof on);
#endif
}

static inline void bw_note_local_address(struct msghdr *message, bw_address *local) {
    for (struct cmsghdr *each = CMSG_FIRSTHDR(message); each; each = CMSG_NXTHDR(message, each)) {
#ifdef IP_PKTINFO
        if (each->cmsg_level == IPPROTO_IP && each->cmsg_type == IP_PKTINFO) {
            local->v4.sin_family = AF_INET;
            local->v4.sin_addr = ((struct in_pktinfo *)CMSG_DATA(each))->ipi_spec_dst;
        }
#endif
#ifdef IPV6_RECVPKTINFO
        if (each->cmsg_level == IPPROTO_IPV6 && each->cmsg_type == IPV6_PKTINFO) {
            local->v6.sin6_family = AF_INET6;
            local->v6.sin6_addr = ((struct in6_pktinfo *)CMSG_DATA(each))->ipi6_addr;
        }
#endif
    }
}

/* Fill up to BW_DATAGRAMS_A_CALL of them, and return how many. */
static inline int bw_receive_datagrams(int fd, bw_datagram *datagrams) {
    bw_message messages[BW_DATAGRAMS_A_CALL];
    bw_control controls[BW_DATAGRAMS_A_CALL];
    struct iovec parts[BW_DATAGRAMS_A_CALL];
    for (int i = 0; i < BW_DATAGRAMS_A_CALL; i++) {
        memset(&datagrams[i].route, 0, sizeof(bw_route));
        parts[i] = (struct iovec){datagrams[i].data, BW_DATAGRAM_BYTES};
        messages[i].msg_hdr = (struct msghdr){
            .msg_name = &datagrams[i].route.peer, .msg_namelen = sizeof(bw_address),
            .msg_iov = &parts[i], .msg_iovlen = 1,
            .msg_control = &controls[i], .msg_controllen = sizeof(bw_control)};
    }
#ifdef __linux__
    int count = recvmmsg(fd, messages, BW_DATAGRAMS_A_CALL, MSG_DONTWAIT, NULL);
#else
    int count = 0;
    for (ssize_t size; count < BW_DATAGRAMS_A_CALL; count++) {
        if ((size = recvmsg(fd, &messages[count].msg_hdr, MSG_DONTWAIT)) < 0)
            break;
        messages[count].msg_len = size;
    }
#endif
    for (int i = 0; i < count; i++) {
        datagrams[i].size = messages[i].msg_len;
        bw_note_local_address(&messages[i].msg_hdr, &datagrams[i].route.local);
    }
    return count < 0 ? 0 : count;
}

static inline void *bw_add_control(struct msghdr *message, bw_control *control, int level, int type,
                                   size_t size) {
    memset(control, 0, sizeof *control);
    message->msg_control = control;
    message->msg_controllen = CMSG_SPACE(size);
    control->aligned.cmsg_level = level;
    control->aligned.cmsg_type = type;
    control->aligned.cmsg_len = CMSG_LEN(size);
    return CMSG_DATA(&control->aligned);
}

/* Returns whether the kernel took it. */
static inline int bw_send_datagram(int fd, bw_route *route, char *data, size_t size) {
    bw_control control;
    struct msghdr message = {
        .msg_name = &route->peer,
        .msg_namelen = route->peer.any.sa_family == AF_INET ? sizeof route->peer.v4
                                                            : sizeof route->peer.v6,
        .msg_iov = &(struct iovec){data, size}, .msg_iovlen = 1};
#ifdef IP_PKTINFO
    if (route->local.any.sa_family == AF_INET) {
        struct in_pktinfo *info =
            bw_add_control(&message, &control, IPPROTO_IP, IP_PKTINFO, sizeof *info);
        info->ipi_spec_dst = route->local.v4.sin_addr;
    }
#endif
#ifdef IPV6_RECVPKTINFO
    if (route->local.any.sa_family == AF_INET6) {
        struct in6_pktinfo *info =
            bw_add_control(&message, &control, IPPROTO_IPV6, IPV6_PKTINFO, sizeof *info);
        info->ipi6_addr = route->local.v6.sin6_addr;
    }
#endif
    if (sendmsg(fd, &message, MSG_DONTWAIT) >= 0)
        return 1;
    /* A broadcast or multicast address cannot be a source. */
    message.msg_control = NULL;
    message.msg_controllen = 0;
    return sendmsg(fd, &message, MSG_DONTWAIT) >= 0;
}
