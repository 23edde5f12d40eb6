// RUN: warploom-opt %s -p loops-to-tile --split-input-file --verify-diagnostics | filecheck %s

// CHECK: loops.kernel: has a loops.store that depends on %r0, which nothing runs over; add it to the axes, or reduce or fold over it
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  loops.kernel "f" (%p0) {
    %a = loops.load %x[%p0, %r0] : f32
    loops.store %a, %y[%p0]
  }
  return
}

// -----

// CHECK: loops.kernel: has a loops.load that depends on two axes of one name; rename one of them
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  %twin = loops.axis p0 to %c8
  loops.kernel "f" (%p0) {
    %a = loops.load %x[%p0, %twin] : f32
    loops.store %a, %y[%p0]
  }
  return
}

// -----

// CHECK: loops.reduce: needs an axis, not %c8; make one with loops.axis
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  loops.kernel "f" (%p0) {
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%c8) : f32
    loops.store %s, %y[%p0]
  }
  return
}

// -----

// CHECK: loops.load: needs 2 indices for %x, not 1
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  loops.kernel "f" (%p0) {
    %s = loops.load %x[%p0] : f32
    loops.store %s, %y[%p0]
  }
  return
}

// -----

// CHECK: loops.axis: has no value where loops.index uses it; move that op into a loops.tensor or a loops.kernel
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  %next = loops.index %p0 + 1
  loops.kernel "f" (%p0) {
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %y[%p0]
  }
  return
}

// -----

// CHECK: loops.store: updates %out in place; mark that buffer `mutable`
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  %out = loops.buffer () : !tile.view<8xf32>
  loops.kernel "f" (%p0) {
    %a = loops.load %x[%p0, %p0] : f32
    loops.store %a, %out[%p0] with add
  }
  return
}

// -----

// CHECK: loops.kernel: has %p0 in neither `grid` nor `serial`; add it to one
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) attributes {loops.stage = "scheduled"} {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  loops.kernel "f" (%p0) {
    loops.schedule grid () tile (%r0) by [8] layout (%r0)
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %y[%p0]
  }
  return
}

// -----

// CHECK: loops.schedule: tiles %r0; add it to `layout`
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) attributes {loops.stage = "scheduled"} {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  loops.kernel "f" (%p0) {
    loops.schedule grid (%p0) tile (%r0) by [8] layout ()
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %y[%p0]
  }
  return
}

// -----

// CHECK: loops.kernel: scans along %p0; make that axis `serial`
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) attributes {loops.stage = "scheduled"} {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  loops.kernel "f" (%p0) {
    loops.schedule grid (%p0) tile (%p0) by [4] layout (%p0)
    %a = loops.load %x[%p0, %p0] : f32
    %s = loops.scan %a along %p0 with add : f32
    loops.store %s, %y[%p0]
  }
  return
}

// -----

// CHECK: loops.kernel: has tiles that cross the pieces of %r0; use a size that divides them
func.func @pieces(%x: !tile.view<1000xf32>) -> !tile.view<4xf32> attributes {loops.stage = "scheduled"} {
  %c4 = arith.constant 4 : index
  %c1000 = arith.constant 1000 : index
  %p0 = loops.axis p0 to %c4
  %r0 = loops.axis r0 to %c1000
  %out = loops.buffer () : !tile.view<4xf32>
  loops.kernel "sum" (%p0) {
    loops.split %r0 by 256 into %p0
    loops.schedule grid (%p0) tile (%r0) by [512] layout (%r0)
    %a = loops.load %x[%r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %out[%p0]
  }
  return %out : !tile.view<4xf32>
}

// -----

// CHECK: loops.kernel: has a matmul without tiled axes for each of M, N and K; tile those, with M first in `layout`
func.func @f(%a: !tile.view<64x64xf16>, %b: !tile.view<64x64xf16>) -> !tile.view<64x64xf32> attributes {loops.stage = "scheduled"} {
  %c64 = arith.constant 64 : index
  %p0 = loops.axis p0 to %c64
  %p1 = loops.axis p1 to %c64
  %r0 = loops.axis r0 to %c64
  %out = loops.buffer () : !tile.view<64x64xf32>
  loops.kernel "matmul" (%p0, %p1) {
    loops.schedule grid (%p0, %p1) tile (%p0, %p1) by [64, 64] layout (%p0, %p1) matmuls
    %x = loops.load %a[%p0, %r0] : f16
    %y = loops.load %b[%p1, %r0] : f16
    %term = loops.multiply %x, %y : f32
    %sum = loops.reduce add %term over (%r0) : f32
    loops.store %sum, %out[%p0, %p1]
  }
  return %out : !tile.view<64x64xf32>
}

// -----

// CHECK: loops.kernel: has %old in a fold whose axes it does not list; add them
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  loops.kernel "f" (%p0) {
    %a = loops.load %x[%p0, %p0] : f32
    %old = loops.state "s0" (%p0) : f32
    %new = tile.elementwise mul %old, %a : f32
    %s = loops.fold ["s0"] over (%r0) first (%a) next (%new) : f32
    loops.store %s, %y[%p0]
  }
  return
}

// -----

// CHECK: loops.launch: has a kernel that writes %first while another uses it; launch them in turn
func.func @f(%x: !tile.view<1000xf32>, %y: !tile.view<1000xf32>) -> (!tile.view<1000xf32>, !tile.view<1000xf32>) attributes {loops.stage = "scheduled"} {
  %c1000 = arith.constant 1000 : index
  %p0 = loops.axis p0 to %c1000
  %first = loops.buffer () : !tile.view<1000xf32>
  %second = loops.buffer () : !tile.view<1000xf32>
  loops.launch {
    loops.kernel "first" (%p0) {
      loops.schedule grid (%p0) tile (%p0) by [256] layout (%p0)
      %a = loops.load %x[%p0] : f32
      loops.store %a, %first[%p0]
    }
    loops.kernel "second" (%p0) {
      loops.schedule grid (%p0) tile (%p0) by [256] layout (%p0)
      %b = loops.load %first[%p0] : f32
      loops.store %b, %second[%p0]
    }
  }
  return %first, %second : !tile.view<1000xf32>, !tile.view<1000xf32>
}

// -----

// CHECK: loops.kernel in this form needs the function attribute loops.stage = "scheduled"
func.func @f(%x: !tile.view<8x8xf32>, %y: !tile.view<8xf32>) {
  %c8 = arith.constant 8 : index
  %p0 = loops.axis p0 to %c8
  %r0 = loops.axis r0 to %c8
  loops.kernel "f" (%p0) {
    loops.schedule grid (%p0) tile (%r0) by [8] layout (%r0)
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %y[%p0]
  }
  return
}
