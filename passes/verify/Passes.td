// The passes of this phase. passes/Passes.td includes this file.

def VerifySchedule : Fsdp_Pass<"verify-schedule"> {
  let summary = "Proves that a scheduled and planned program is safe to run";
  let description = [{
    Changes nothing. It rejects

    - a collective or a copy without exactly one wait, or whose data is touched before it;
    - a use after reshard, and a gathered segment not resharded exactly once;
    - buffers that overlap while both are alive on any stream, or across micro-batches;
    - an arena that the budget has no room for;
    - in any sequence of modes, a gradient that is added to garbage, overwritten, left out
      or not summed over each axis exactly once, and weights that are read but not gathered;
    - a gradient that is not applied exactly once;
    - replicas or resident weights that an update would leave behind;
    - a matrix of Muon's that is not orthogonalised exactly once, after its step;
    - a tensor that is read after a call has overwritten it;
    - an early update of weights that are still to be gathered or read;
    - a result that is not all of a call's own storage, and a `backward` that does not take
      `forward`'s results, overwrites them, or reads what another forward may have changed;
    - an order of collectives that could differ between ranks.
  }];
}
