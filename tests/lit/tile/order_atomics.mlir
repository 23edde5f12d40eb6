// RUN: warploom-opt %s --split-input-file -p 'tile-order-atomics' | filecheck %s

// An atomic on an array that the kernel never reads is relaxed. One on a flag that some block reads releases.
// CHECK-LABEL: @flags
// CHECK:         tile.atomic add %one, %total[%c0] order relaxed
// CHECK-NEXT:    tile.atomic exchange %one, %flags[%i] order release
// CHECK-NEXT:    tile.atomic add %one, %flags[%c0] order acq_rel
func.func @flags(%total: !tile.view<?xi32>, %flags: !tile.view<?xi32>, %out: !tile.view<?xi32>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  tile.grid "k" (%i) to (%n) step (%c1) {
    %a = tile.atomic add %one, %total[%c0] : i32
    %b = tile.atomic exchange %one, %flags[%i] : i32
    %c = tile.atomic add %one, %flags[%c0] : i32
    tile.store %c, %out[%i] axes []
  }
  func.return
}

// -----

// An atomic that takes a ticket before any write has nothing to release. An explicit order is kept.
// CHECK-LABEL: @ticket
// CHECK:         tile.atomic add %one, %next[%c0] order acquire
// CHECK:         tile.atomic add %one, %done[%c0] order release
func.func @ticket(%next: !tile.view<?xi32>, %done: !tile.view<?xi32>, %out: !tile.view<?xi32>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  tile.grid "k" (%i) to (%n) step (%c1) {
    %ticket = tile.atomic add %one, %next[%c0] : i32
    tile.scatter %one, %out[%ticket]
    %a = tile.atomic add %one, %done[%c0] order release : i32
  }
  func.return
}

// -----

// A loop spins if only a new value in memory can end it. A loop that counts up to a loaded bound does not.
// CHECK-LABEL: @loops
// CHECK:         tile.atomic_load %flags[%i] mask
// CHECK:         #schedule.loop<spins>
// CHECK:         tile.load %lengths[%i]
// CHECK-NOT:     #schedule.loop<spins>
func.func @loops(%flags: !tile.view<?xi32>, %lengths: !tile.view<?xi32>, %out: !tile.view<?xi32>, %n: index) {
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  tile.grid "k" (%i) to (%n) step (%c1) {
    scf.while () : () -> () {
      %flag = tile.load %flags[%i] axes [] : i32
      %unset = arith.cmpi eq, %flag, %zero : i32
      scf.condition(%unset)
    } do {
      scf.yield
    }
    %count = scf.while (%k = %zero) : (i32) -> i32 {
      %length = tile.load %lengths[%i] axes [] : i32
      %more = arith.cmpi slt, %k, %length : i32
      scf.condition(%more) %k : i32
    } do {
    ^bb0(%j: i32):
      %following = arith.addi %j, %one : i32
      scf.yield %following : i32
    }
    tile.store %count, %out[%i] axes []
  }
  func.return
}
