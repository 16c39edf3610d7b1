/* The causes of errors that a caller can do something about. Messages may change between releases; these do not. */
#ifndef FSDPC_ERROR_CODES_H
#define FSDPC_ERROR_CODES_H

typedef enum fsdpc_error_code {
  /* The cause is none of the others. */
  FSDPC_CODE_NONE = 0,
  /* The ranks differ in their programs, their settings or another fact. */
  FSDPC_CODE_DISAGREEMENT = 1,
  /* The ranks differ in a number that is an input of their program. */
  FSDPC_CODE_OTHER_NUMBER = 2,
  /* Two dimensions of a batch differ, and the program has one size for both. */
  FSDPC_CODE_TIED_DIMENSIONS = 3,
  /* The step has more micro-batches than the caller has planned for. */
  FSDPC_CODE_MORE_MICRO_BATCHES = 4,
  /* The step must keep its gradients, and the program's memory budget has none. */
  FSDPC_CODE_OVER_BUDGET = 5,
  /* The step's settings change an option that the program's update was traced for. */
  FSDPC_CODE_OTHER_OPTION = 6,
  /* The optimizer's own code refuses the step's settings or its state. */
  FSDPC_CODE_UNMET_REQUIREMENT = 7,
  /* A batch has other keys, other values besides its tensors, or other empty tensors than the program was traced for.
   */
  FSDPC_CODE_OTHER_FORM = 8
} fsdpc_error_code;

#endif
