// RUN: warploom-opt %s -p graph-to-tile --split-input-file | filecheck %s
// RUN: warploom-opt %s -p 'graph-to-tile{tile=128,176,32}' --split-input-file | filecheck %s --check-prefix=TILE

// Widened operands reach the product narrow, a transpose is the load's axes, and a bias is loaded at its own size.
// CHECK-LABEL: @linear(
// CHECK:         tile.grid "matmul" {{.*}} step (%c128, %c256)
// CHECK:           scf.for
// CHECK-NEXT:        %[[A:.*]] = tile.load %x{{.*}} axes [0, 1] : !tile.reg<128x64xbf16>
// CHECK-NEXT:        %[[B:.*]] = tile.load %w{{.*}} axes [1, 0] : !tile.reg<64x256xbf16>
// CHECK-NEXT:        tile.matmul %[[A]], %[[B]] plus
// CHECK:           tile.load %bias{{.*}} : !tile.reg<256xf32>
// CHECK:           tile.store
// CHECK-NOT:     tile.grid
// TILE-LABEL:  @linear(
// TILE:          tile.load %w{{.*}} : !tile.reg<32x176xbf16>
func.func @linear(%x: tensor<4096x512xbf16>, %w: tensor<4096x512xbf16>, %bias: tensor<4096xf32>) -> tensor<4096x4096xbf16> {
  %a = arith.extf %x : tensor<4096x512xbf16> to tensor<4096x512xf32>
  %b = arith.extf %w : tensor<4096x512xbf16> to tensor<4096x512xf32>
  %e = tensor.empty() : tensor<4096x4096xf32>
  %c = linalg.broadcast ins(%bias : tensor<4096xf32>) outs(%e : tensor<4096x4096xf32>) dimensions = [0]
  %d = linalg.matmul_transpose_b ins(%a, %b : tensor<4096x512xf32>, tensor<4096x512xf32>)
      outs(%c : tensor<4096x4096xf32>) -> tensor<4096x4096xf32>
  %r = arith.truncf %d : tensor<4096x4096xf32> to tensor<4096x4096xbf16>
  return %r : tensor<4096x4096xbf16>
}

// -----

// A softmax reads its row once, and keeps it.
// CHECK-LABEL: @softmax(
// CHECK:         tile.load %x{{.*}} : !tile.reg<{{([0-9]+x)?}}4096xf32>
// CHECK-NOT:     {{tile.load|scf.for}}
// CHECK:         tile.store
func.func @softmax(%x: tensor<512x4096xf32>) -> tensor<512x4096xf32> {
  %r = linalg.softmax dimension(1) ins(%x : tensor<512x4096xf32>) outs(%x : tensor<512x4096xf32>) -> tensor<512x4096xf32>
  return %r : tensor<512x4096xf32>
}

// -----

// The maximum, the sum and the second product share one loop, and the scores are never stored.
// CHECK-LABEL: @attention(
// CHECK-NEXT:    host.alloc () : !tile.view<8x1024x64xf16>
// CHECK-NOT:     host.alloc
// CHECK:         tile.load %q
// CHECK:         scf.for
// CHECK-NEXT:      tile.load %k
// CHECK-NEXT:      tile.matmul
// CHECK:           tile.reduce max
// CHECK:           tile.reduce add
// CHECK:           %[[P:.*]] = tile.convert {{.*}} : !tile.reg<128x128xf16>
// CHECK-NEXT:      %[[V:.*]] = tile.load %v
// CHECK-NEXT:      tile.matmul %[[P]], %[[V]] plus
// CHECK-NOT:     scf.for
// CHECK:         func.return
!heads = tensor<8x1024x64xf16>
func.func @attention(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %r = tm_tensor.attention ins(%q, %k, %v : !heads, !heads, !heads) outs(%q : !heads) -> !heads
  return %r : !heads
}

// -----

// Slices and reshapes are views. Extents that must agree are tested once, before anything runs.
// CHECK-LABEL: @views(
// CHECK:         host.assert {{.*}}mismatched shapes
// CHECK:         %[[VIEW:.*]] = tile.view %x {{.*}} : !tile.view<?x4x8xf32>
// CHECK:         tile.grid "add"
// CHECK:           tile.load %[[VIEW]]
// CHECK-NOT:     {{tile.gather|tile.grid}}
// CHECK:         func.return
func.func @views(%x: tensor<?x64xf32>, %y: tensor<?x4x8xf32>) -> tensor<?x4x8xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x64xf32>
  %odd = tensor.extract_slice %x[0, 1] [%n, 32] [1, 2] : tensor<?x64xf32> to tensor<?x32xf32>
  %split = tensor.expand_shape %odd [[0], [1, 2]] output_shape [%n, 4, 8] : tensor<?x32xf32> into tensor<?x4x8xf32>
  %r = arith.addf %split, %y : tensor<?x4x8xf32>
  return %r : tensor<?x4x8xf32>
}

// -----

// A convolution has one loop over its taps and channels, which loads a box of pixels as the rows of a matrix.
// CHECK-LABEL: @convolution(
// CHECK-NOT:     tile.gather
// CHECK:         scf.for
// CHECK-NOT:       scf.for
// CHECK:           %[[BOX:.*]] = tile.load {{.*}} : !tile.reg<{{[0-9]+x[0-9]+x[0-9x]+}}f16>
// CHECK-NEXT:      %[[ROWS:.*]] = tile.reshape %[[BOX]]
// CHECK:           tile.matmul %[[ROWS]]
func.func @convolution(%x: tensor<32x30x30x64xf16>, %filters: tensor<3x3x64x64xf16>, %y: tensor<32x28x28x64xf32>) -> tensor<32x28x28x64xf32> {
  %r = linalg.conv_2d_nhwc_hwcf ins(%x, %filters : tensor<32x30x30x64xf16>, tensor<3x3x64x64xf16>)
      outs(%y : tensor<32x28x28x64xf32>) -> tensor<32x28x28x64xf32>
  return %r : tensor<32x28x28x64xf32>
}

// -----

// A loop that inserts a slice writes only that slice, in place.
// CHECK-LABEL: @rows(
// CHECK:         %[[STATE:.*]] = host.alloc () : !tile.view<8x100xf32>
// CHECK:         scf.for
// CHECK-NOT:       host.alloc
// CHECK:           %[[ROW:.*]] = tile.load %row{{.*}} : !tile.reg<100xf32>
// CHECK-NEXT:      tile.store %[[ROW]], %[[STATE]]
// CHECK:         func.return %[[STATE]]
func.func @rows(%x: tensor<8x100xf32>, %row: tensor<100xf32>, %n: index) -> tensor<8x100xf32> {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %r = scf.for %i = %c0 to %n step %c2 iter_args(%so_far = %x) -> tensor<8x100xf32> {
    %next = tensor.insert_slice %row into %so_far[%i, 0] [1, 100] [1, 1] : tensor<100xf32> into tensor<8x100xf32>
    scf.yield %next : tensor<8x100xf32>
  }
  return %r : tensor<8x100xf32>
}
