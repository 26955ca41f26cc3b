// Names an expression that tests/cpu/faults.h makes wrong, to show that the tests would notice.
#pragma once

#ifndef MDM_FAULT_SITE
#define MDM_FAULT_SITE(name, expression) (expression)
#endif
