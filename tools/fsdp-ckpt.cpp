#include "runtime/checkpoint/Commands.h"

int main(int argc, char **argv) { return fsdpc::checkpointMain(argc, argv); }
