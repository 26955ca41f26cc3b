// The CPU backend's entry points. mdm_kernels/_core/kernels.py says what each must do.
#pragma once

#include "common/choose.h"
#include "common/select.h"
#include "common/walk.h"
#include "cpu/job.h"

namespace mdm::cpu {

struct Machine {
  Kernels kernels;
  int threads;
};

Tally run(const Draw& call, Machine machine);         // launch.cpp
Tally run(const Gradient& call, Machine machine);     // launch.cpp
Tally run(const ClassDraw& call, Machine machine);    // launch.cpp
Tally run(const Walking& call, Machine machine);      // launch.cpp
Tally run(const Selection& call, Machine machine);    // select.cpp
Tally run(const Choice& call, Machine machine);       // choose.cpp
Tally run(const CoinFlips& call, Machine machine);    // choose.cpp
Tally run(const RandomWords& call, Machine machine);  // choose.cpp

}  // namespace mdm::cpu
