/* PyTorch's OpenMP threads join a run at its first parallel kernel, and stay until it ends.
   So a signal handler that runs meanwhile finds PyTorch on one thread. */
#pragma once

typedef struct ig_team ig_team;

/* A signal handler may start a run within another, so this returns the team of the outer one. */
ig_team *ig_openmp_begin_run(void);
void ig_openmp_end_run(ig_team *outer);
