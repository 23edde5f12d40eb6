// RUN: warploom-opt %s -p loops-schedule --split-input-file | filecheck %s

// A few long rows are summed in pieces, and a second kernel adds up the pieces' sums.
// CHECK-LABEL: @long_rows(
// CHECK-SAME:    loops.stage = "scheduled"
// CHECK:           loops.split %r0 by {{[0-9]+}} into %[[PIECE:.*]]
// CHECK:           loops.store %{{.*}}, %[[PARTIAL:t[0-9]+]][{{.*}}%[[PIECE]]
// CHECK:         loops.kernel
// CHECK-NOT:       loops.split
// CHECK:           loops.load %[[PARTIAL]]
// CHECK-NEXT:      loops.reduce add
func.func @long_rows(%x: !tile.view<4x4194304xf32>) -> !tile.view<4xf32> attributes {loops.stage = "fused"} {
  %c4 = arith.constant 4 : index
  %c4194304 = arith.constant 4194304 : index
  %p0 = loops.axis p0 to %c4
  %r0 = loops.axis r0 to %c4194304
  %out = loops.buffer () : !tile.view<4xf32>
  loops.kernel "sum" (%p0) {
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %out[%p0]
  }
  return %out : !tile.view<4xf32>
}

// -----

// Many short rows fill the card as they are.
// CHECK-LABEL: @short_rows(
// CHECK-NOT:     loops.split
// CHECK:           loops.schedule grid (%p0) tile
// CHECK-NOT:     loops.kernel
func.func @short_rows(%x: !tile.view<16384x1024xf32>) -> !tile.view<16384xf32> attributes {loops.stage = "fused"} {
  %c16384 = arith.constant 16384 : index
  %c1024 = arith.constant 1024 : index
  %p0 = loops.axis p0 to %c16384
  %r0 = loops.axis r0 to %c1024
  %out = loops.buffer () : !tile.view<16384xf32>
  loops.kernel "sum" (%p0) {
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %out[%p0]
  }
  return %out : !tile.view<16384xf32>
}

// -----

// With `?` extents the host chooses among schedules, of which one splits the rows.
// CHECK-LABEL: @any_rows(
// CHECK:         loops.variants (%
// CHECK:           loops.split
func.func @any_rows(%x: !tile.view<?x?xf32>) -> !tile.view<?xf32> attributes {loops.stage = "fused"} {
  %m = tile.dim %x, 0
  %n = tile.dim %x, 1
  %p0 = loops.axis p0 to %m
  %r0 = loops.axis r0 to %n
  %out = loops.buffer (%m) : !tile.view<?xf32>
  loops.kernel "sum" (%p0) {
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.store %s, %out[%p0]
  }
  return %out : !tile.view<?xf32>
}

// -----

// A long scan along the contiguous axis takes one pass, in which each block looks back at the earlier ones.
// CHECK-LABEL: @long_scan(
// CHECK:           loops.schedule grid (%p0, %p1) {{.*}} look_back
// CHECK-NOT:     loops.kernel
// CHECK:           loops.scan
func.func @long_scan(%x: !tile.view<2x8388608xf32>) -> !tile.view<2x8388608xf32> attributes {loops.stage = "fused"} {
  %c2 = arith.constant 2 : index
  %c8388608 = arith.constant 8388608 : index
  %p0 = loops.axis p0 to %c2
  %p1 = loops.axis p1 to %c8388608
  %out = loops.buffer () : !tile.view<2x8388608xf32>
  loops.kernel "cumsum" (%p0, %p1) {
    %a = loops.load %x[%p0, %p1] : f32
    %s = loops.scan %a along %p1 with add : f32
    loops.store %s, %out[%p0, %p1]
  }
  return %out : !tile.view<2x8388608xf32>
}

// -----

// A long scan down columns is split: one kernel totals the pieces, and another scans each on top of those.
// CHECK-LABEL: @scan_down_columns(
// CHECK:           loops.split %r0 by [[LENGTH:[0-9]+]] into
// CHECK:           loops.reduce add
// CHECK:         loops.kernel
// CHECK-NEXT:      loops.split %p0 by [[LENGTH]] into
// CHECK:           loops.scan
func.func @scan_down_columns(%x: !tile.view<262144x64xf32>) -> !tile.view<262144x64xf32> attributes {loops.stage = "fused"} {
  %c262144 = arith.constant 262144 : index
  %c64 = arith.constant 64 : index
  %p0 = loops.axis p0 to %c262144
  %p1 = loops.axis p1 to %c64
  %out = loops.buffer () : !tile.view<262144x64xf32>
  loops.kernel "cumsum" (%p0, %p1) {
    %a = loops.load %x[%p0, %p1] : f32
    %s = loops.scan %a along %p0 with add : f32
    loops.store %s, %out[%p0, %p1]
  }
  return %out : !tile.view<262144x64xf32>
}

// -----

// Short scans stay inside a block.
// CHECK-LABEL: @short_scans(
// CHECK-NOT:     loops.split
// CHECK:           loops.schedule grid (%p0) serial (%p1)
// CHECK-NOT:     look_back
func.func @short_scans(%x: !tile.view<16384x1024xf32>) -> !tile.view<16384x1024xf32> attributes {loops.stage = "fused"} {
  %c16384 = arith.constant 16384 : index
  %c1024 = arith.constant 1024 : index
  %p0 = loops.axis p0 to %c16384
  %p1 = loops.axis p1 to %c1024
  %out = loops.buffer () : !tile.view<16384x1024xf32>
  loops.kernel "cumsum" (%p0, %p1) {
    %a = loops.load %x[%p0, %p1] : f32
    %s = loops.scan %a along %p1 with add : f32
    loops.store %s, %out[%p0, %p1]
  }
  return %out : !tile.view<16384x1024xf32>
}

// -----

// The operands of a large matmul with an odd K are copied into rows that TMA can take.
// CHECK-LABEL: @odd_k(
// CHECK-COUNT-2: loops.buffer padded () : !tile.view<4096x3008xf16>
// CHECK:           loops.schedule {{.*}} matmuls
func.func @odd_k(%a: !tile.view<4096x3001xf16>, %b: !tile.view<4096x3001xf16>) -> !tile.view<4096x4096xf32> attributes {loops.stage = "fused"} {
  %c4096 = arith.constant 4096 : index
  %c3001 = arith.constant 3001 : index
  %p0 = loops.axis p0 to %c4096
  %p1 = loops.axis p1 to %c4096
  %r0 = loops.axis r0 to %c3001
  %out = loops.buffer () : !tile.view<4096x4096xf32>
  loops.kernel "matmul" (%p0, %p1) {
    %x = loops.load %a[%p0, %r0] : f16
    %y = loops.load %b[%p1, %r0] : f16
    %term = loops.multiply %x, %y : f32
    %sum = loops.reduce add %term over (%r0) : f32
    loops.store %sum, %out[%p0, %p1]
  }
  return %out : !tile.view<4096x4096xf32>
}

// -----

// For a small one that would not pay.
// CHECK-LABEL: @small_odd_k(
// CHECK-NOT:     padded
// CHECK:           loops.schedule {{.*}} matmuls
func.func @small_odd_k(%a: !tile.view<64x31xf16>, %b: !tile.view<64x31xf16>) -> !tile.view<64x64xf32> attributes {loops.stage = "fused"} {
  %c64 = arith.constant 64 : index
  %c31 = arith.constant 31 : index
  %p0 = loops.axis p0 to %c64
  %p1 = loops.axis p1 to %c64
  %r0 = loops.axis r0 to %c31
  %out = loops.buffer () : !tile.view<64x64xf32>
  loops.kernel "matmul" (%p0, %p1) {
    %x = loops.load %a[%p0, %r0] : f16
    %y = loops.load %b[%p1, %r0] : f16
    %term = loops.multiply %x, %y : f32
    %sum = loops.reduce add %term over (%r0) : f32
    loops.store %sum, %out[%p0, %p1]
  }
  return %out : !tile.view<64x64xf32>
}

// -----

// An operand that many blocks would compute is stored first.
// CHECK-LABEL: @wide_prologue(
// CHECK:         %[[LEFT:.*]] = loops.buffer () : !tile.view<4096x1024xf16>
// CHECK:           tile.elementwise abs
// CHECK:           loops.schedule {{.*}} matmuls
// CHECK-NEXT:      loops.load %[[LEFT]]
func.func @wide_prologue(%a: !tile.view<4096x1024xf16>, %b: !tile.view<8192x1024xf16>) -> !tile.view<4096x8192xf32> attributes {loops.stage = "fused"} {
  %c4096 = arith.constant 4096 : index
  %c8192 = arith.constant 8192 : index
  %c1024 = arith.constant 1024 : index
  %p0 = loops.axis p0 to %c4096
  %p1 = loops.axis p1 to %c8192
  %r0 = loops.axis r0 to %c1024
  %out = loops.buffer () : !tile.view<4096x8192xf32>
  loops.kernel "matmul" (%p0, %p1) {
    %x = loops.load %a[%p0, %r0] : f16
    %left = tile.elementwise abs %x : f16
    %y = loops.load %b[%p1, %r0] : f16
    %term = loops.multiply %left, %y : f32
    %sum = loops.reduce add %term over (%r0) : f32
    loops.store %sum, %out[%p0, %p1]
  }
  return %out : !tile.view<4096x8192xf32>
}

// -----

// One that a single block wants is computed there.
// CHECK-LABEL: @narrow_prologue(
// CHECK:           loops.schedule {{.*}} matmuls
// CHECK:           tile.elementwise abs
// CHECK-NOT:     loops.kernel
func.func @narrow_prologue(%a: !tile.view<65536x1024xf16>, %b: !tile.view<64x1024xf16>) -> !tile.view<65536x64xf32> attributes {loops.stage = "fused"} {
  %c65536 = arith.constant 65536 : index
  %c64 = arith.constant 64 : index
  %c1024 = arith.constant 1024 : index
  %p0 = loops.axis p0 to %c65536
  %p1 = loops.axis p1 to %c64
  %r0 = loops.axis r0 to %c1024
  %out = loops.buffer () : !tile.view<65536x64xf32>
  loops.kernel "matmul" (%p0, %p1) {
    %x = loops.load %a[%p0, %r0] : f16
    %left = tile.elementwise abs %x : f16
    %y = loops.load %b[%p1, %r0] : f16
    %term = loops.multiply %left, %y : f32
    %sum = loops.reduce add %term over (%r0) : f32
    loops.store %sum, %out[%p0, %p1]
  }
  return %out : !tile.view<65536x64xf32>
}

// -----

// Small independent kernels share a launch.
// CHECK-LABEL: @independent(
// CHECK:         loops.launch {
// CHECK-NEXT:      loops.kernel "first"
// CHECK:           loops.kernel "second"
func.func @independent(%x: !tile.view<1000xf32>, %y: !tile.view<1000xf32>) -> (!tile.view<1000xf32>, !tile.view<1000xf32>) attributes {loops.stage = "fused"} {
  %c1000 = arith.constant 1000 : index
  %p0 = loops.axis p0 to %c1000
  %first = loops.buffer () : !tile.view<1000xf32>
  %second = loops.buffer () : !tile.view<1000xf32>
  loops.kernel "first" (%p0) {
    %a = loops.load %x[%p0] : f32
    loops.store %a, %first[%p0]
  }
  loops.kernel "second" (%p0) {
    %b = loops.load %y[%p0] : f32
    loops.store %b, %second[%p0]
  }
  return %first, %second : !tile.view<1000xf32>, !tile.view<1000xf32>
}

// -----

// Those that read the same memory become one kernel, which reads it once.
// CHECK-LABEL: @siblings(
// CHECK:         loops.kernel "first"
// CHECK:           %[[A:.*]] = loops.load %x
// CHECK-COUNT-2:   loops.store %[[A]]
func.func @siblings(%x: !tile.view<1000xf32>, %y: !tile.view<1000xf32>) -> (!tile.view<1000xf32>, !tile.view<1000xf32>) attributes {loops.stage = "fused"} {
  %c1000 = arith.constant 1000 : index
  %p0 = loops.axis p0 to %c1000
  %first = loops.buffer () : !tile.view<1000xf32>
  %second = loops.buffer () : !tile.view<1000xf32>
  loops.kernel "first" (%p0) {
    %a = loops.load %x[%p0] : f32
    loops.store %a, %first[%p0]
  }
  loops.kernel "second" (%p0) {
    %b = loops.load %x[%p0] : f32
    loops.store %b, %second[%p0]
  }
  return %first, %second : !tile.view<1000xf32>, !tile.view<1000xf32>
}

// -----

// One that reads another's result at other places waits for it.
// CHECK-LABEL: @dependent(
// CHECK-NOT:     loops.launch
// CHECK:         loops.kernel "first"
// CHECK:         loops.kernel "second"
func.func @dependent(%x: !tile.view<1000xf32>, %y: !tile.view<1000xf32>) -> (!tile.view<1000xf32>, !tile.view<1000xf32>) attributes {loops.stage = "fused"} {
  %c1000 = arith.constant 1000 : index
  %p0 = loops.axis p0 to %c1000
  %first = loops.buffer () : !tile.view<1000xf32>
  %second = loops.buffer () : !tile.view<1000xf32>
  loops.kernel "first" (%p0) {
    %a = loops.load %x[%p0] : f32
    loops.store %a, %first[%p0]
  }
  loops.kernel "second" (%p0) {
    %c0 = arith.constant 0 : index
    %b = loops.load %first[%c0] : f32
    loops.store %b, %second[%p0]
  }
  return %first, %second : !tile.view<1000xf32>, !tile.view<1000xf32>
}

// -----

// One that reads another's result where that was written joins it. What no other needs is not stored.
// CHECK-LABEL: @joined(
// CHECK:         %[[A:.*]] = loops.load %x[%p0]
// CHECK-NEXT:    loops.store %[[A]]
// CHECK-NEXT:    }
// CHECK-NEXT:    func.return
func.func @joined(%x: !tile.view<1000xf32>, %y: !tile.view<1000xf32>) -> !tile.view<1000xf32> attributes {loops.stage = "fused"} {
  %c1000 = arith.constant 1000 : index
  %p0 = loops.axis p0 to %c1000
  %first = loops.buffer () : !tile.view<1000xf32>
  %second = loops.buffer () : !tile.view<1000xf32>
  loops.kernel "first" (%p0) {
    %a = loops.load %x[%p0] : f32
    loops.store %a, %first[%p0]
  }
  loops.kernel "second" (%p0) {
    %b = loops.load %first[%p0] : f32
    loops.store %b, %second[%p0]
  }
  return %second : !tile.view<1000xf32>
}
