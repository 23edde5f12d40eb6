// RUN: warploom-opt %s --split-input-file -p tile-drop-wraps | filecheck %s

// Only the elements below %n are stored, so the load is masked. The host tests that no start is negative.
// CHECK-LABEL: @stored_below_the_limit
// CHECK:         scf.if
// CHECK:           tile.grid "copy"
// CHECK-NOT:         rem
// CHECK:             tile.gather %x[%at] mask
// CHECK:           tile.grid "copy_strided"
// CHECK:             rem
func.func @stored_below_the_limit(%x: !tile.view<?xf32>, %y: !tile.view<?xf32>, %n: i32, %start: i32) {
  %c1 = arith.constant 1 : index
  tile.grid "copy" (%i) to (%c1) step (%c1) {
    %steps = tile.iota 0 : !tile.reg<64xi32>
    %at = tile.elementwise add %steps, %start : !tile.reg<64xi32>
    %wrapped = tile.elementwise rem %at, %n : !tile.reg<64xi32>
    %values = tile.gather %x[%wrapped] : !tile.reg<64xf32>
    %inside = tile.elementwise lt %at, %n : !tile.reg<64xi1>
    tile.scatter %values, %y[%at] mask %inside
  }
  func.return
}

// -----

// A clamp needs no test.
// CHECK-LABEL: @clamped
// CHECK-NOT:     scf.if
// CHECK:         tile.gather %x[%at] mask
func.func @clamped(%x: !tile.view<?xf32>, %y: !tile.view<?xf32>, %last: i32) {
  %c1 = arith.constant 1 : index
  tile.grid "copy" (%i) to (%c1) step (%c1) {
    %at = tile.iota 0 : !tile.reg<64xi32>
    %clamped = tile.elementwise min %last, %at : !tile.reg<64xi32>
    %values = tile.gather %x[%clamped] : !tile.reg<64xf32>
    %inside = tile.elementwise le %at, %last : !tile.reg<64xi1>
    tile.scatter %values, %y[%at] mask %inside
  }
  func.return
}

// -----

// The store has another limit, and a scan carries the wrapped elements to other places.
// CHECK-LABEL: @observed
// CHECK:         tile.gather %x[%wrapped] :
// CHECK:         tile.gather %x[%clamped] :
func.func @observed(%x: !tile.view<?xf32>, %y: !tile.view<?xf32>, %n: i32, %m: i32) {
  %c1 = arith.constant 1 : index
  tile.grid "copy" (%i) to (%c1) step (%c1) {
    %at = tile.iota 0 : !tile.reg<64xi32>
    %inside = tile.elementwise le %at, %m : !tile.reg<64xi1>
    %wrapped = tile.elementwise rem %at, %n : !tile.reg<64xi32>
    %values = tile.gather %x[%wrapped] : !tile.reg<64xf32>
    tile.scatter %values, %y[%at] mask %inside
    %clamped = tile.elementwise min %at, %m : !tile.reg<64xi32>
    %others = tile.gather %x[%clamped] : !tile.reg<64xf32>
    %sums = tile.scan add %others axis 0 : !tile.reg<64xf32>
    tile.scatter %sums, %y[%at] mask %inside
  }
  func.return
}
