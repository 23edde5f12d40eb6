// RUN: warploom-opt %s --split-input-file -p 'tile-simplify' | filecheck %s

// A value that is added to a matmul becomes its accumulator.
// CHECK-LABEL: @sum_joins_product
// CHECK:         tile.matmul %t, %t plus %t
// CHECK-NEXT:    tile.store
func.func @sum_joins_product(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf32>
    %p = tile.matmul %t, %t : !tile.reg<64x64xf32>
    %s = tile.elementwise add %t, %p : !tile.reg<64x64xf32>
    tile.store %s, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// A matmul whose result has another use is left alone.
// CHECK-LABEL: @product_used_twice
// CHECK:         tile.matmul %t, %t :
// CHECK-NEXT:    tile.elementwise add
func.func @product_used_twice(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf32>
    %p = tile.matmul %t, %t : !tile.reg<64x64xf32>
    %s = tile.elementwise add %p, %p : !tile.reg<64x64xf32>
    tile.store %s, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// A load absorbs a transpose.
// CHECK-LABEL: @transposed_load
// CHECK:         tile.load {{.*}} axes [1, 0] : !tile.reg<64x32xf32>
// CHECK-NEXT:    tile.store
func.func @transposed_load(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<32x64xf32>
    %u = tile.transpose %t order [1, 0] : !tile.reg<64x32xf32>
    tile.store %u, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// Only a view that is the same for all work tiles moves to the host plan.
// CHECK-LABEL: @views
// CHECK:         %same = tile.view
// CHECK-NEXT:    tile.grid
// CHECK-NEXT:    %own = tile.view
func.func @views(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %c8 = arith.constant 8 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %same = tile.view %x offset %c8 sizes [%c4] strides [%c1] : !tile.view<4xf32>
    %own = tile.view %x offset %i sizes [%c4] strides [%c1] : !tile.view<4xf32>
    %t = tile.load %same[%c0] axes [0] : !tile.reg<4xf32>
    tile.store %t, %own[%c0] axes [0]
  }
  func.return
}

// -----

// A body that is only a named function of its two arguments takes that name. A reversed scan has none.
// CHECK-LABEL: @named_functions
// CHECK:         tile.reduce max %t axis 0
// CHECK:         tile.reduce_with
// CHECK:         tile.scan_with
func.func @named_functions(%x: !tile.view<?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %t = tile.load %x[%c0] axes [0] : !tile.reg<8xf32>
    %largest = tile.reduce_with %t axis 0 : !tile.reg<1xf32> {
    ^bb0(%a: f32, %b: f32):
      %r = tile.elementwise max %b, %a : f32
      tile.yield %r
    }
    %first = tile.reduce_with %t axis 0 : !tile.reg<1xf32> {
    ^bb0(%a: f32, %b: f32):
      %r = tile.elementwise max %a, %a : f32
      tile.yield %r
    }
    %suffixes = tile.scan_with %t axis 0 reverse : !tile.reg<8xf32> {
    ^bb0(%a: f32, %b: f32):
      %r = tile.elementwise add %a, %b : f32
      tile.yield %r
    }
    tile.store %largest, %x[%c0] axes [0]
    tile.store %first, %x[%c0] axes [0]
    tile.store %suffixes, %x[%c0] axes [0]
  }
  func.return
}

// -----

// The host plan takes over a choice between matmuls, but not one that depends on the loop's counter.
// CHECK-LABEL: @unswitch
// CHECK:         scf.if %flag
// CHECK-NEXT:      tile.grid
// CHECK-NOT:         scf.if %flag
// CHECK:             scf.if %first
// CHECK:           tile.grid
// CHECK-NOT:         scf.if %flag
func.func @unswitch(%x: !tile.view<?x?xf32>, %flag: i1, %length: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    scf.for %k = %c0 to %length step %c1 {
      %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<8x8xf32>
      %u = scf.if %flag -> (!tile.reg<8x8xf32>) {
        %p = tile.matmul %t, %t : !tile.reg<8x8xf32>
        scf.yield %p : !tile.reg<8x8xf32>
      } else {
        %p = tile.matmul %t, %t plus %t : !tile.reg<8x8xf32>
        scf.yield %p : !tile.reg<8x8xf32>
      }
      %first = arith.cmpi eq, %k, %c0 : index
      %v = scf.if %first -> (!tile.reg<8x8xf32>) {
        %p = tile.matmul %u, %t : !tile.reg<8x8xf32>
        scf.yield %p : !tile.reg<8x8xf32>
      } else {
        %p = tile.matmul %t, %u : !tile.reg<8x8xf32>
        scf.yield %p : !tile.reg<8x8xf32>
      }
      tile.store %v, %x[%c0, %c0] axes [0, 1]
    }
  }
  func.return
}
