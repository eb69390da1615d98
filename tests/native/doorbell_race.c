/* Processes hand tickets back and forth, with random delays in every window where a wake-up could
 * be lost. A wait lasts far longer than any delay, so only a lost wake-up can use it up. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static void dawdle(void) {
    if (rand() % 3 == 0)
        usleep((useconds_t)(rand() % 100));
}

#define ES_RACE_WINDOW() dawdle()
#include DOORBELL_SOURCE

#define FOLLOWERS 2
#define PATIENCE_NS INT64_C(5000000000)
#define FIRST_TICKET (UINT32_MAX - 100) /* So that the tickets wrap. */

static void await_ticket(uint32_t *bell, uint32_t ticket) {
    es_waiter waiter = {.sleep_only_until = rand() % 4 ? INT64_MAX : 0};
    int64_t start = es_now_ns();
    if (!es_bell_wait(bell, ticket, PATIENCE_NS, &waiter) || es_now_ns() - start >= PATIENCE_NS) {
        puts("lost a wake-up");
        exit(1);
    }
}

int main(int count, char **arguments) {
    const uint32_t last = FIRST_TICKET + (uint32_t)atoi(arguments[count - 1]);
    es_control *control =
        mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    es_bell_ring(&control->requested, FIRST_TICKET);
    for (int slot = 0; slot < FOLLOWERS; slot++) {
        uint32_t *completed = &es_slot_at(control, slot)->completed;
        es_bell_ring(completed, FIRST_TICKET);
        if (fork())
            continue;
        srand((unsigned)slot + 2);
        for (uint32_t ticket = FIRST_TICKET; ticket++ != last;) {
            await_ticket(&control->requested, ticket);
            if (es_command_read(control, ticket).argument != ticket)
                exit(2);
            es_bell_ring(completed, ticket);
        }
        return 0;
    }
    for (uint32_t ticket = FIRST_TICKET; ticket++ != last;) {
        es_command_write(control, ticket, (es_command){ES_ORDER, ticket});
        es_bell_ring(&control->requested, ticket);
        for (int slot = 0; slot < FOLLOWERS; slot++)
            await_ticket(&es_slot_at(control, slot)->completed, ticket);
    }
    int failed = 0;
    for (int status; wait(&status) > 0;)
        failed |= status;
    return failed != 0;
}
