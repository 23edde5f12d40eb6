// RUN: warploom-opt %s --split-input-file -p 'tile-find-windows' | filecheck %s

// A range under a bound becomes a view that ends at the bound, and a check that the view is inside the array.
// CHECK-LABEL: @bounded_range
// CHECK:         %[[VIEW:.*]] = tile.view %x
// CHECK:         tile.load %[[VIEW]]
// CHECK-NEXT:    tile.assert %{{.*}}, "an index of tile.gather is out of bounds"
// CHECK-NEXT:    tile.store
// CHECK-NOT:     tile.gather %
func.func @bounded_range(%x: !tile.view<?xf32>, %y: !tile.view<?xf32>) {
  %n = tile.dim %y, 0
  %c128 = arith.constant 128 : index
  tile.grid "k" (%i) to (%n) step (%c128) {
    %lanes = tile.iota 0 : !tile.reg<128xi32>
    %first = tile.convert %i : i32
    %end = tile.convert %n : i32
    %at = tile.elementwise add %lanes, %first : !tile.reg<128xi32>
    %kept = tile.elementwise lt %at, %end : !tile.reg<128xi1>
    %t = tile.gather %x[%at] mask %kept : !tile.reg<128xf32>
    tile.store %t, %y[%i] axes [0]
  }
  func.return
}

// -----

// A range that wraps around is no window.
// CHECK-LABEL: @wrapped_range
// CHECK-NOT:     tile.view %
// CHECK:         tile.gather %x{{.*}} is not a window{{.*}} wrap round
func.func @wrapped_range(%x: !tile.view<?xf32>, %y: !tile.view<?xf32>) {
  %n = tile.dim %y, 0
  %c128 = arith.constant 128 : index
  tile.grid "k" (%i) to (%n) step (%c128) {
    %lanes = tile.iota 0 : !tile.reg<128xi32>
    %end = tile.convert %n : i32
    %at = tile.elementwise rem %lanes, %end : !tile.reg<128xi32>
    %t = tile.gather %x[%at] : !tile.reg<128xf32>
    tile.store %t, %y[%i] axes [0]
  }
  func.return
}

// -----

// An atomic that only adds a matmul's result to a window is a combining store.
// CHECK-LABEL: @atomic_window
// CHECK-NOT:     = tile.atomic
// CHECK:         tile.store %t, {{.*}} combine add
func.func @atomic_window(%x: !tile.view<?x?xbf16>, %y: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %a = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xbf16>
    %t = tile.matmul %a, %a : !tile.reg<64x64xf32>
    %rows = tile.iota 0 : !tile.reg<64x64xi32>
    %columns = tile.iota 1 : !tile.reg<64x64xi32>
    %sums = tile.elementwise add %rows, %columns : !tile.reg<64x64xi32>
    %old = tile.atomic add %t, %y[%rows, %columns] order relaxed : !tile.reg<64x64xf32>
  }
  func.return
}

// -----

// One that adds several elements to the same place stays an atomic.
// CHECK-LABEL: @atomic_diagonals
// CHECK-NOT:     combine
// CHECK:         = tile.atomic add
func.func @atomic_diagonals(%x: !tile.view<?x?xbf16>, %y: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %a = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xbf16>
    %t = tile.matmul %a, %a : !tile.reg<64x64xf32>
    %rows = tile.iota 0 : !tile.reg<64x64xi32>
    %columns = tile.iota 1 : !tile.reg<64x64xi32>
    %sums = tile.elementwise add %rows, %columns : !tile.reg<64x64xi32>
    %old = tile.atomic add %t, %y[%c0, %sums] order relaxed : !tile.reg<64x64xf32>
  }
  func.return
}

// -----

// An inner loop of a known length advances an outer loop's offset by a known amount: 3 x 128 here.
// CHECK-LABEL: @nested_loops
// CHECK:         arith.constant 384 : index
// CHECK:         tile.load
// CHECK-NOT:     tile.gather %
func.func @nested_loops(%x: !tile.view<?xf32>, %y: !tile.view<?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %c128 = arith.constant 128 : i32
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %lanes = tile.iota 0 : !tile.reg<128xi32>
    %end = scf.for %j = %c0 to %c3 step %c1 iter_args(%first = %lanes) -> (!tile.reg<128xi32>) {
      %last = scf.for %k = %c0 to %c3 step %c1 iter_args(%at = %first) -> (!tile.reg<128xi32>) {
        %t = tile.gather %x[%at] : !tile.reg<128xf32>
        tile.store %t, %y[%i] axes [0]
        %next = tile.elementwise add %at, %c128 : !tile.reg<128xi32>
        scf.yield %next : !tile.reg<128xi32>
      }
      scf.yield %last : !tile.reg<128xi32>
    }
  }
  func.return
}
