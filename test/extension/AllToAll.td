// The collective that docs/extending.md adds. No pass and no analysis knows it.

include "dialects/fsdp/FsdpBase.td"

def Fsdp_AllToAllOp : Fsdp_Collective<"all_to_all", "Gathers", "Equal"> {
  let summary = "Starts to send each rank along some axes its part of each source";
}
