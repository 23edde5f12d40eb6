// RUN: warploom-opt %s --split-input-file --verify-diagnostics -p lower-to-tile | filecheck %s

// The line is the innermost one outside Triton's own library.
// CHECK: user.py:7:3: tt.extern_elementwise calls __nv_j0f, which warploom does not have
tt.func public @bessel(%x: f32) {
  %y = tt.extern_elementwise %x {symbol = "__nv_j0f"} : (f32) -> f32 loc(#call)
  tt.return
}
#library = loc("/site/triton/language/standard.py":1:2)
#user = loc("y"("user.py":7:3))
#call = loc(callsite(#library at #user))

// -----

// CHECK: tt.int_to_ptr treats an address as a number
tt.func public @table(%address: i64) {
  %p = tt.int_to_ptr %address : i64 -> !tt.ptr<f32>
  tt.return
}

// -----

// CHECK: tt.atomic_rmw has the scope "sys", but atomics order memory only within one GPU
tt.func public @system(%p: !tt.ptr<i32>, %x: i32) {
  %old = tt.atomic_rmw add, acq_rel, sys, %p, %x : (!tt.ptr<i32>, i32) -> i32
  tt.return
}

// -----

// CHECK: unknown op ttg.local_alloc in Triton IR; give the `ttir` stage
tt.func public @later() {
  ttg.local_alloc
}

// -----

// CHECK: tt.store: needs f32, not i32
tt.func public @mistyped(%p: !tt.ptr<f32>, %x: i32) {
  tt.store %p, %x : !tt.ptr<f32>
  tt.return
}
