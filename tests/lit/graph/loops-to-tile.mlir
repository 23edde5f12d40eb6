// RUN: warploom-opt %s -p loops-to-tile --split-input-file | filecheck %s

// The schedule is obeyed: a reduction longer than its tile is a loop, whose lanes meet afterwards.
// CHECK-LABEL: @looped(
// CHECK:         tile.grid {{.*}} to (%c512) step (%c8)
// CHECK:           scf.for {{.*}} to %c256 step %c64
// CHECK-NEXT:        tile.load %x{{.*}} : !tile.reg<8x64xf32>
// CHECK:           tile.reduce add %{{.*}} axis 1
func.func @looped(%x: !tile.view<512x256xf32>) -> !tile.view<512xf32> attributes {loops.stage = "scheduled"} {
  %c512 = arith.constant 512 : index
  %c256 = arith.constant 256 : index
  %p0 = loops.axis p0 to %c512
  %r0 = loops.axis r0 to %c256
  %out = loops.buffer () : !tile.view<512xf32>
  loops.kernel "sum" (%p0) {
    loops.schedule grid (%p0) tile (%p0, %r0) by [8, 64] layout (%p0, %r0)
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %out[%p0]
  }
  return %out : !tile.view<512xf32>
}

// -----

// One that fits its tile has no loop, and `layout` orders the tile's dimensions.
// CHECK-LABEL: @whole(
// CHECK-NOT:       scf.for
// CHECK:           tile.load %x{{.*}} axes [1, 0] : !tile.reg<256x8xf32>
// CHECK:           tile.reduce add %{{.*}} axis 0
func.func @whole(%x: !tile.view<512x256xf32>) -> !tile.view<512xf32> attributes {loops.stage = "scheduled"} {
  %c512 = arith.constant 512 : index
  %c256 = arith.constant 256 : index
  %p0 = loops.axis p0 to %c512
  %r0 = loops.axis r0 to %c256
  %out = loops.buffer () : !tile.view<512xf32>
  loops.kernel "sum" (%p0) {
    loops.schedule grid (%p0) tile (%p0, %r0) by [8, 256] layout (%r0, %p0)
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %out[%p0]
  }
  return %out : !tile.view<512xf32>
}

// -----

// A block of a split reduction loops over its own piece, and the last piece ends with the axis.
// CHECK-LABEL: @pieces(
// CHECK:           %[[START:.*]] = arith.muli %{{.*}}, %c256
// CHECK:           %[[END:.*]] = arith.minsi %{{.*}}, %c1000
// CHECK:           scf.for %{{.*}} = %[[START]] to %[[END]] step %c64
func.func @pieces(%x: !tile.view<1000xf32>) -> !tile.view<4xf32> attributes {loops.stage = "scheduled"} {
  %c4 = arith.constant 4 : index
  %c1000 = arith.constant 1000 : index
  %p0 = loops.axis p0 to %c4
  %r0 = loops.axis r0 to %c1000
  %out = loops.buffer () : !tile.view<4xf32>
  loops.kernel "sum" (%p0) {
    loops.split %r0 by 256 into %p0
    loops.schedule grid (%p0) tile (%r0) by [64] layout (%r0)
    %a = loops.load %x[%r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %out[%p0]
  }
  return %out : !tile.view<4xf32>
}

// -----

// With `matmuls` a sum of products is a matmul, and the schedule's attributes go to the grid.
// CHECK-LABEL: @matmul(
// CHECK:         tile.grid {{.*}} step (%c64, %c128) stages 3
// CHECK:           tile.matmul {{.*}} : !tile.reg<64x128xf32>
func.func @matmul(%a: !tile.view<512x256xf16>, %b: !tile.view<512x256xf16>) -> !tile.view<512x512xf32> attributes {loops.stage = "scheduled"} {
  %c512 = arith.constant 512 : index
  %c256 = arith.constant 256 : index
  %p0 = loops.axis p0 to %c512
  %p1 = loops.axis p1 to %c512
  %r0 = loops.axis r0 to %c256
  %out = loops.buffer () : !tile.view<512x512xf32>
  loops.kernel "matmul" (%p0, %p1) {
    loops.schedule grid (%p0, %p1) tile (%p0, %p1, %r0) by [64, 128, 32] layout (%p0, %p1) matmuls {stages = 3}
    %x = loops.load %a[%p0, %r0] : f16
    %y = loops.load %b[%p1, %r0] : f16
    %term = loops.multiply %x, %y : f32
    %sum = loops.reduce add %term over (%r0) : f32
    loops.store %sum, %out[%p0, %p1]
  }
  return %out : !tile.view<512x512xf32>
}

// -----

// Without it the same kernel multiplies elementwise.
// CHECK-LABEL: @no_matmul(
// CHECK-NOT:       tile.matmul
// CHECK:           tile.elementwise mul
// CHECK-NOT:       tile.matmul
func.func @no_matmul(%a: !tile.view<512x256xf16>, %b: !tile.view<512x256xf16>) -> !tile.view<512x512xf32> attributes {loops.stage = "scheduled"} {
  %c512 = arith.constant 512 : index
  %c256 = arith.constant 256 : index
  %p0 = loops.axis p0 to %c512
  %p1 = loops.axis p1 to %c512
  %r0 = loops.axis r0 to %c256
  %out = loops.buffer () : !tile.view<512x512xf32>
  loops.kernel "matmul" (%p0, %p1) {
    loops.schedule grid (%p0, %p1) tile (%p1, %r0) by [16, 256] layout (%p1, %r0)
    %x = loops.load %a[%p0, %r0] : f16
    %y = loops.load %b[%p1, %r0] : f16
    %term = loops.multiply %x, %y : f32
    %sum = loops.reduce add %term over (%r0) : f32
    loops.store %sum, %out[%p0, %p1]
  }
  return %out : !tile.view<512x512xf32>
}

// -----

// The kernels of a launch lie one after another along one grid.
// CHECK-LABEL: @shared(
// CHECK:         tile.grid {{.*}} to (%c8) step (%c1)
// CHECK:           scf.if
// CHECK:             tile.load %x
// CHECK:           else
// CHECK:             tile.load %y
// CHECK-NOT:     tile.grid
func.func @shared(%x: !tile.view<1000xf32>, %y: !tile.view<1000xf32>) -> (!tile.view<1000xf32>, !tile.view<1000xf32>) attributes {loops.stage = "scheduled"} {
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
      %b = loops.load %y[%p0] : f32
      loops.store %b, %second[%p0]
    }
  }
  return %first, %second : !tile.view<1000xf32>, !tile.view<1000xf32>
}

// -----

// A work tile skips its loops if each of its elements would only be written back.
// CHECK-LABEL: @repair(
// CHECK:         tile.reduce or
// CHECK:         scf.if
// CHECK:           scf.for
// CHECK:           tile.store
func.func @repair(%x: !tile.view<512x256xf32>) -> !tile.view<512xf32> attributes {loops.stage = "scheduled"} {
  %c512 = arith.constant 512 : index
  %c256 = arith.constant 256 : index
  %p0 = loops.axis p0 to %c512
  %r0 = loops.axis r0 to %c256
  %out = loops.buffer mutable () : !tile.view<512xf32>
  loops.kernel "sum" (%p0) {
    loops.schedule grid (%p0) tile (%p0) by [128] layout (%p0)
    %old = loops.load %out[%p0] : f32
    %nan = tile.elementwise ne %old, %old : i1
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    %new = tile.elementwise select %nan, %s, %old : f32
    loops.store %new, %out[%p0]
  }
  return %out : !tile.view<512xf32>
}
