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
#include "control.h"

#define FOLLOWERS 2
#define TIMEOUT_NS INT64_C(5000000000)
#define FIRST_TICKET (UINT32_MAX - 100) /* So that the tickets wrap. */

static void await_ticket(uint32_t *bell, uint32_t ticket) {
    es_waiter waiter = {.sleep_only_until = rand() % 4 ? INT64_MAX : 0};
    int64_t start = es_now_ns();
    if (!es_bell_wait(bell, ticket, TIMEOUT_NS, &waiter) || es_now_ns() - start >= TIMEOUT_NS) {
        puts("lost a wake-up");
        exit(1);
    }
}

int main(int count, char **arguments) {
    const uint32_t last = FIRST_TICKET + (uint32_t)atoi(arguments[count - 1]);
    void *memory = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const es_control control = es_control_at(memory, FOLLOWERS, 1, 1);
    uint32_t *requested = &control.slots->requested, news = 0;
    control.news->wanted = 1;
    es_bell_ring(requested, FIRST_TICKET);
    for (int run = 0; run < FOLLOWERS; run++) {
        es_bell_ring(&control.runs[run].completed, FIRST_TICKET);
        if (fork())
            continue;
        srand((unsigned)run + 2);
        for (uint32_t ticket = FIRST_TICKET; ticket++ != last;) {
            await_ticket(requested, ticket);
            if (es_command_read(&control, 0, ticket).run != ticket % 1000)
                exit(2);
            es_report(&control, &control.runs[run], ticket);
        }
        return 0;
    }
    for (uint32_t ticket = FIRST_TICKET; ticket++ != last;) {
        es_command_write(&control, 0, ticket, (es_command){ES_STEP, ticket % 1000});
        es_bell_ring(requested, ticket);
        news += FOLLOWERS;
        if (ticket % 2)
            await_ticket(&control.news->bell, news);
        for (int run = 0; run < FOLLOWERS; run++)
            await_ticket(&control.runs[run].completed, ticket);
    }
    int failed = 0;
    for (int status; wait(&status) > 0;)
        failed |= status;
    return failed != 0;
}
