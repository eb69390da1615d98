/* In the style of the first bindings for PufferLib 4.0, with no random stream. It reaches
 * its rows as MY_USES_PERM has it. An agent observes, and is paid, its action. */
typedef struct Log {
    float n;
} Log;

typedef struct Early {
    Log log;
    unsigned char *observations, *views[2];
    float *actions, *rewards, *terminals, *moves[2], *pay[2];
    int num_agents;
} Early;

void c_reset(Early *env) { *env->views[0] = *env->views[1] = 9; }

void c_step(Early *env) {
    for (int agent = 0; agent < 2; agent++)
        *env->pay[agent] = *env->views[agent] = *env->moves[agent];
}

void c_render(Early *env) {}
void c_close(Early *env) {}

#define OBS_SIZE 1
#define NUM_ATNS 1
#define ACT_SIZES {5}
#define OBS_TYPE UNSIGNED_CHAR
#define MY_USES_PERM
#define Env Early
#include "env_binding.h"

void my_setup_perm(StaticVec *vec, Env *env, int first) {
    for (int agent = 0; agent < env->num_agents; agent++) {
        int row = vec->agent_perm ? vec->agent_perm[first + agent] : first + agent;
        env->views[agent] = (unsigned char *)vec->observations + row * obs_element_size();
        env->moves[agent] = vec->actions + row;
        env->pay[agent] = vec->rewards + row;
    }
}

void my_init(Env *env, Dict *kwargs) { env->num_agents = 2; }
void my_log(Log *log, Dict *out) {}
