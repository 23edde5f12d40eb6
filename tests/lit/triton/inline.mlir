// RUN: warploom-opt %s --split-input-file --verify-diagnostics -p tt-inline | filecheck %s

// An early return becomes an scf.if as the file is read, so its function can be inlined into a loop.
// CHECK-LABEL: tt.func public @in_a_loop
// CHECK:         scf.for
// CHECK:           %[[SIZE:.*]] = scf.if %{{.*}} -> (i32) {
// CHECK-NEXT:        scf.yield %i
// CHECK-NEXT:      } else {
// CHECK-NEXT:        arith.subi
// CHECK:           tt.store %out, %[[SIZE]]
// CHECK-NOT:   @size
tt.func public @in_a_loop(%out: !tt.ptr<i32>, %n: i32) {
  scf.for %i = %n to %n step %n : i32 {
    %size = tt.call @size(%i) : (i32) -> i32
    tt.store %out, %size : !tt.ptr<i32>
  }
  tt.return
}
tt.func private @size(%x: i32) -> i32 {
  %c0 = arith.constant 0 : i32
  %positive = arith.cmpi sgt, %x, %c0 : i32
  cf.cond_br %positive, ^bb1, ^bb2
^bb1:
  tt.return %x : i32
^bb2:
  %negated = arith.subi %c0, %x : i32
  tt.return %negated : i32
}

// -----

// Two branches that meet again share what follows them.
// CHECK-LABEL: tt.func public @meeting
// CHECK-NEXT:    %[[CHOSEN:.*]] = scf.if %flag -> (i32) {
// CHECK:         tt.store %out, %[[CHOSEN]]
// CHECK-NEXT:    tt.return
tt.func public @meeting(%out: !tt.ptr<i32>, %flag: i1, %a: i32, %b: i32) {
  cf.cond_br %flag, ^bb2(%a : i32), ^bb1
^bb1:
  cf.br ^bb2(%b : i32)
^bb2(%x: i32):
  tt.store %out, %x : !tt.ptr<i32>
  tt.return
}

// -----

// CHECK: @again is recursive, so it cannot be inlined
tt.func public @again() {
  tt.call @again() : () -> ()
  tt.return
}

// -----

// CHECK: these branches form a loop; use scf.for or scf.while
tt.func public @circle(%flag: i1) {
  cf.br ^bb1
^bb1:
  cf.cond_br %flag, ^bb1, ^bb2
^bb2:
  tt.return
}
