// The functions are built into NVRTC; only the constants are missing.
#pragma once

#ifndef INFINITY
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FFFFFFF)
#endif
