/* One env, with each of its buffers followed by memory that faults when touched. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "hosted.h"

#define FENCE_BYTES ((size_t)1 << 28)
#define STEPS 16
#define ROWS_FOR_ANY_ENV 240 /* A multiple of the commonest numbers of agents. */
#define SECONDS_ON_STAND_INS 2

static int report;
static const char *stage = "option";
static char *fences[ES_PUFFER_BUFFERS];
static bool has_failed;

static void asked(void *self, const char *key) {
    (void)self;
    dprintf(report, "%s %s\n", stage, key);
}

/* Carries on, so as to name every option that is missing; but the env may hang on the stand-in. */
static double missing(void *self, const char *key) {
    (void)self;
    dprintf(report, "missing-%s %s\n", stage, key);
    has_failed = true;
    alarm(SECONDS_ON_STAND_INS);
    return 1;
}

static void failed(void *self, const char *message) {
    (void)self;
    dprintf(report, "failed-%s %.*s\n", stage, (int)strcspn(message, "\n"), message);
    has_failed = true;
}

static void on_fault(int number, siginfo_t *info, void *context) {
    (void)context;
    for (int i = 0; i < ES_PUFFER_BUFFERS; i++) {
        char line[] = "overran ?\n";
        line[8] = (char)('0' + i);
        if (fences[i] && (uintptr_t)info->si_addr - (uintptr_t)fences[i] < FENCE_BYTES &&
            write(report, line, sizeof line - 1) < 0)
            break;
    }
    raise(number);
}

static void *zeroed(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) {
        perror("the env's buffers");
        _exit(1);
    }
    return memory;
}

static void bind_fenced(const es_hosted *hosted, void *env, void **buffers) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (int i = 0; i < ES_PUFFER_BUFFERS; i++) {
        size_t bytes = es_hosted_bytes(hosted, i), open = (bytes / page + 1) * page;
        char *start = mmap(NULL, open + FENCE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED || mprotect(start, open, PROT_READ | PROT_WRITE)) {
            perror("the env's buffers");
            _exit(1);
        }
        fences[i] = start + open;
        buffers[i] = fences[i] - bytes;
    }
    hosted->definition->bind(env, buffers);
}

/* Each part's first legal choice. */
static void choose(const es_hosted *hosted, const char *mask, float *actions) {
    const es_puffer_definition *definition = hosted->definition;
    for (int64_t i = 0; definition->has_mask && i < hosted->agents * hosted->action_size; i++) {
        int size = definition->action_sizes[i % hosted->action_size], action = 0;
        while (action < size - 1 && !mask[action])
            action++;
        actions[i] = (float)action;
        mask += size;
    }
}

/* A 3.0 env may read its terminals back, to restart one step late, so the driver cannot clear them
 * for every env. Such an env clears them itself, which shows when they are set before a step. */
static bool clears_terminals(const es_hosted *hosted, const es_puffer_step *step, void *terminals) {
    for (int i = 0; i < STEPS; i++) {
        memset(terminals, 1, es_hosted_bytes(hosted, ES_TERMINALS));
        hosted->definition->step(step);
        if (memchr(step->terminals, 0, (size_t)hosted->agents))
            return true;
    }
    return false;
}

static void play(const es_hosted *hosted, void *env, void *const *buffers) {
    const size_t agents = (size_t)hosted->agents;
    float *actions = zeroed(agents * (size_t)hosted->action_size * sizeof(float));
    es_puffer_step step = {env,
                           1,
                           hosted->agents,
                           hosted->action_size,
                           actions,
                           zeroed(agents * sizeof(float)),
                           zeroed(agents),
                           zeroed(1),
                           buffers};
    dprintf(report, "in c_reset\n");
    hosted->definition->reset(env);
    dprintf(report, "in c_step\n");
    for (int i = 0; i < STEPS; i++) {
        choose(hosted, buffers[ES_MASK], actions);
        hosted->definition->step(&step);
    }
    if (hosted->definition->contract == 3 &&
        !clears_terminals(hosted, &step, buffers[ES_TERMINALS]))
        dprintf(report, "keeps-terminals\n");
}

void es_hosted_trial(es_hosted *hosted, int out) {
    const es_puffer_definition *definition = hosted->definition;
    report = out;
    *definition->host = (es_puffer_host){NULL, asked, missing, failed};
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_RESETHAND};
    sigaction(SIGSEGV, &action, NULL);

    dprintf(report, "in my_shared\n");
    es_hosted_share(hosted);
    dprintf(report, "in my_init\n");
    void *buffers[ES_PUFFER_BUFFERS], *env = zeroed(definition->env_bytes);
    int32_t made = 1;
    if (definition->contract == 3)
        bind_fenced(hosted, env, buffers);
    if (definition->make_all)
        env = definition->make_all(&hosted->kwargs,
                                   hosted->agents ? hosted->agents : ROWS_FOR_ANY_ENV, &made);
    else
        es_hosted_init(hosted, env, 0);
    if (!env || made < 1)
        failed(NULL, "my_vec_init made no env; give the number in one as the option 'agents'");
    else if (definition->agents && (hosted->agents = definition->agents(env)) < 1)
        failed(NULL, "my_init must set env->num_agents");
    if (has_failed)
        return;
    dprintf(report, "agents %d\n", hosted->agents);
    if (definition->contract > 3) {
        int32_t choices = 0;
        for (int32_t i = 0; i < definition->action_count; i++)
            choices += definition->action_sizes[i];
        if (definition->mask_size && definition->mask_size != choices) {
            failed(NULL, "MY_ACTION_MASK must be the sum of ACT_SIZES");
            return;
        }
        bind_fenced(hosted, env, buffers);
    }
    play(hosted, env, buffers);

    dprintf(report, "in my_get\n");
    const es_dict *values = definition->get ? definition->get(env) : &(es_dict){0};
    for (int i = 0; i < values->size; i++)
        if (!values->items[i].ptr)
            dprintf(report, "get %s\n", values->items[i].key);
    dprintf(report, "passed\n");
    stage = "put"; /* Given nothing, my_put may well fail; by then it has named what it reads. */
    if (definition->put)
        definition->put(env, &(es_dict){0});
}
