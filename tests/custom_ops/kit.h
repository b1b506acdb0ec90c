#pragma once
#define FLOATS(tensor) ((float *)(tensor)->data)
