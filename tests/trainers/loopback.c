/* Preloaded into the processes that the trainers' tests start: a socket for every address gets the loopback address.
 * torch's rendezvous store and srun listen on all interfaces, and have no option against it. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int fd, const struct sockaddr *address, socklen_t size) {
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    if (size >= sizeof v4 && address->sa_family == AF_INET) {
        v4 = *(const struct sockaddr_in *)address;
        if (v4.sin_addr.s_addr == htonl(INADDR_ANY)) v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return syscall(SYS_bind, fd, &v4, sizeof v4);
    }
    if (size >= sizeof v6 && address->sa_family == AF_INET6) {
        int only_v6 = 0;
        socklen_t length = sizeof only_v6;
        getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only_v6, &length);
        v6 = *(const struct sockaddr_in6 *)address;
        if (IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr)) inet_pton(AF_INET6, only_v6 ? "::1" : "::ffff:127.0.0.1", &v6.sin6_addr);
        return syscall(SYS_bind, fd, &v6, sizeof v6);
    }
    return syscall(SYS_bind, fd, address, size);
}
