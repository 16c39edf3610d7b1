#include "runtime/checkpoint/Commands.h"
#include "runtime/support/Error.h"

// This program has no LibTorch, and so none of ATen's exceptions.
std::string fsdpc::messageOf(const std::exception &error) { return error.what(); }

int main(int argc, char **argv) { return fsdpc::checkpointMain(argc, argv); }
