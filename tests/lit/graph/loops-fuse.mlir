// RUN: warploom-opt %s -p loops-fuse --split-input-file | filecheck %s

// A reduction joins its one reader, and the kernel records what it took in.
// CHECK-LABEL: @row_statistic(
// CHECK-SAME:    loops.stage = "fused"
// CHECK:         loops.kernel "normalise" (%p0, %p1)
// CHECK-NEXT:      loops.fused 3 "sum" weight 2 reads (%x)
// CHECK-NEXT:      loops.fused 4 "normalise" weight 1 into
// CHECK:           loops.reduce add
// CHECK-NOT:     loops.kernel
func.func @row_statistic(%x: !tile.view<512x256xf32>) -> !tile.view<512x256xf32> {
  %c512 = arith.constant 512 : index
  %c256 = arith.constant 256 : index
  %p0 = loops.axis p0 to %c512
  %p1 = loops.axis p1 to %c256
  %r0 = loops.axis r0 to %c256
  %sums = loops.tensor "sum" (%p0) : !tile.view<512xf32> {
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.yield %s
  }
  %out = loops.tensor "normalise" (%p0, %p1) : !tile.view<512x256xf32> {
    %a = loops.load %x[%p0, %p1] : f32
    %b = loops.load %sums[%p0] : f32
    %c = tile.elementwise div %a, %b : f32
    loops.yield %c
  }
  return %out : !tile.view<512x256xf32>
}

// -----

// A reduction that would be computed again for each use is stored, after the elementwise work that narrows it.
// CHECK-LABEL: @two_uses(
// CHECK:         %[[HALF:.*]] = loops.buffer () : !tile.view<512xf16>
// CHECK:           loops.reduce add
// CHECK:           loops.store %{{.*}}, %[[HALF]][%p0]
// CHECK:         loops.kernel "differences"
// CHECK-NOT:       loops.reduce
func.func @two_uses(%x: !tile.view<512x256xf32>) -> !tile.view<512x512xf16> {
  %c512 = arith.constant 512 : index
  %c256 = arith.constant 256 : index
  %p0 = loops.axis p0 to %c512
  %p1 = loops.axis p1 to %c512
  %r0 = loops.axis r0 to %c256
  %sums = loops.tensor "sum" (%p0) : !tile.view<512xf32> {
    %a = loops.load %x[%p0, %r0] : f32
    %s = loops.reduce add %a over (%r0) : f32
    loops.yield %s
  }
  %half = loops.tensor "round" (%p0) : !tile.view<512xf16> {
    %a = loops.load %sums[%p0] : f32
    %h = tile.convert %a : f16
    loops.yield %h
  }
  %out = loops.tensor "differences" (%p0, %p1) : !tile.view<512x512xf16> {
    %a = loops.load %half[%p0] : f16
    %b = loops.load %half[%p1] : f16
    %d = tile.elementwise sub %a, %b : f16
    loops.yield %d
  }
  return %out : !tile.view<512x512xf16>
}

// -----

// Cheap elementwise work is computed again wherever it is read.
// CHECK-LABEL: @cheap(
// CHECK:         loops.kernel "symmetric"
// CHECK-COUNT-2:   tile.elementwise neg
// CHECK-NOT:     loops.kernel
func.func @cheap(%x: !tile.view<4096x4096xf32>) -> !tile.view<4096x4096xf32> {
  %c4096 = arith.constant 4096 : index
  %p0 = loops.axis p0 to %c4096
  %p1 = loops.axis p1 to %c4096
  %f = loops.tensor "f" (%p0, %p1) : !tile.view<4096x4096xf32> {
    %a = loops.load %x[%p0, %p1] : f32
    %n = tile.elementwise neg %a : f32
    loops.yield %n
  }
  %symmetric = loops.tensor "symmetric" (%p0, %p1) : !tile.view<4096x4096xf32> {
    %a = loops.load %f[%p0, %p1] : f32
    %b = loops.load %f[%p1, %p0] : f32
    %c = tile.elementwise mul %a, %b : f32
    loops.yield %c
  }
  return %symmetric : !tile.view<4096x4096xf32>
}

// -----

// Costly work is stored instead.
// CHECK-LABEL: @costly(
// CHECK-COUNT-2:   tile.elementwise pow
// CHECK-NOT:       tile.elementwise pow
// CHECK:           loops.store %{{.*}}, %[[F:t[0-9]+]]
// CHECK:           loops.load %[[F]]
func.func @costly(%x: !tile.view<4096x4096xf32>) -> !tile.view<4096x4096xf32> {
  %c4096 = arith.constant 4096 : index
  %p0 = loops.axis p0 to %c4096
  %p1 = loops.axis p1 to %c4096
  %f = loops.tensor "f" (%p0, %p1) : !tile.view<4096x4096xf32> {
    %a = loops.load %x[%p0, %p1] : f32
    %p = tile.elementwise pow %a, %a : f32
    %n = tile.elementwise pow %p, %p : f32
    loops.yield %n
  }
  %symmetric = loops.tensor "symmetric" (%p0, %p1) : !tile.view<4096x4096xf32> {
    %a = loops.load %f[%p0, %p1] : f32
    %b = loops.load %f[%p1, %p0] : f32
    %c = tile.elementwise mul %a, %b : f32
    loops.yield %c
  }
  return %symmetric : !tile.view<4096x4096xf32>
}

// -----

// A tensor moves past a kernel that writes other memory.
// CHECK-LABEL: @other_memory(
// CHECK-NOT:     loops.kernel "exp"
// CHECK:         loops.kernel "clear"
// CHECK:         loops.kernel "neg"
// CHECK:           tile.elementwise exp
func.func @other_memory(%x: !tile.view<512xf32>, %y: !tile.view<512xf32>) -> !tile.view<512xf32> {
  %zero = arith.constant 0.0 : f32
  %c512 = arith.constant 512 : index
  %p0 = loops.axis p0 to %c512
  %old = loops.tensor "exp" (%p0) : !tile.view<512xf32> {
    %a = loops.load %x[%p0] : f32
    %e = tile.elementwise exp %a : f32
    loops.yield %e
  }
  loops.kernel "clear" (%p0) {
    loops.store %zero, %y[%p0]
  }
  %out = loops.tensor "neg" (%p0) : !tile.view<512xf32> {
    %a = loops.load %old[%p0] : f32
    %n = tile.elementwise neg %a : f32
    loops.yield %n
  }
  return %out : !tile.view<512xf32>
}

// -----

// It does not move past one that overwrites what it reads.
// CHECK-LABEL: @overwritten(
// CHECK:         loops.kernel "exp"
// CHECK:         loops.kernel "clear"
// CHECK:         loops.kernel "neg"
// CHECK-NOT:       loops.load %x
func.func @overwritten(%x: !tile.view<512xf32>, %y: !tile.view<512xf32>) -> !tile.view<512xf32> {
  %zero = arith.constant 0.0 : f32
  %c512 = arith.constant 512 : index
  %p0 = loops.axis p0 to %c512
  %old = loops.tensor "exp" (%p0) : !tile.view<512xf32> {
    %a = loops.load %x[%p0] : f32
    %e = tile.elementwise exp %a : f32
    loops.yield %e
  }
  loops.kernel "clear" (%p0) {
    loops.store %zero, %x[%p0]
  }
  %out = loops.tensor "neg" (%p0) : !tile.view<512xf32> {
    %a = loops.load %old[%p0] : f32
    %n = tile.elementwise neg %a : f32
    loops.yield %n
  }
  return %out : !tile.view<512xf32>
}

// -----

// Checks join a reader that reaches every element.
// CHECK-LABEL: @all_checked(
// CHECK-NOT:     loops.kernel "assert"
// CHECK:         loops.kernel "sqrt"
// CHECK:           loops.check
func.func @all_checked(%x: !tile.view<512xf32>) -> !tile.view<512xf32> {
  %zero = arith.constant 0.0 : f32
  %c512 = arith.constant 512 : index
  %p0 = loops.axis p0 to %c512
  %valid = loops.tensor "assert" (%p0) : !tile.view<512xf32> {
    %a = loops.load %x[%p0] : f32
    %ok = tile.elementwise ge %a, %zero : i1
    %v = loops.check %a if %ok else "negative" : f32
    loops.yield %v
  }
  %count = arith.constant 512 : index
  %i = loops.axis p0 to %count
  %out = loops.tensor "sqrt" (%i) : !tile.view<512xf32> {
    %a = loops.load %valid[%i] : f32
    %r = tile.elementwise sqrt %a : f32
    loops.yield %r
  }
  return %out : !tile.view<512xf32>
}

// -----

// If it reaches only some, they keep a kernel of their own, so that all are made.
// CHECK-LABEL: @some_read(
// CHECK:         loops.kernel "assert"
// CHECK:           loops.check
// CHECK:         loops.kernel "sqrt"
func.func @some_read(%x: !tile.view<512xf32>) -> !tile.view<100xf32> {
  %zero = arith.constant 0.0 : f32
  %c512 = arith.constant 512 : index
  %p0 = loops.axis p0 to %c512
  %valid = loops.tensor "assert" (%p0) : !tile.view<512xf32> {
    %a = loops.load %x[%p0] : f32
    %ok = tile.elementwise ge %a, %zero : i1
    %v = loops.check %a if %ok else "negative" : f32
    loops.yield %v
  }
  %count = arith.constant 100 : index
  %i = loops.axis p0 to %count
  %out = loops.tensor "sqrt" (%i) : !tile.view<100xf32> {
    %a = loops.load %valid[%i] : f32
    %r = tile.elementwise sqrt %a : f32
    loops.yield %r
  }
  return %out : !tile.view<100xf32>
}
