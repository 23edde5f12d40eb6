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
