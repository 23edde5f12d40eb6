// RUN: warploom-opt %s --split-input-file -p tile-merge | filecheck %s

// Equal stages share a branch. Each work tile of the second waits only for the one that wrote its half.
// The columns are: kind, instance, start, stop, the counter to wait on and its count, and the one to signal.
// CHECK-LABEL: @halves
// CHECK:         %table = host.constant dense<{{\[}}[0, 0, 0, 1, 0, 0, 2, 1], [0, 0, 1, 2, 0, 0, 2, 2], [0, 1, 0, 1, 1, 1, 4, 0], [0, 1, 1, 2, 2, 1, 4, 0]]>
// CHECK-NEXT:    %counters = host.alloc () :
// CHECK:         tile.grid "merged_halves" {{.*}} ordered {
// CHECK:           tile.pick %{{.*}} of (%x, %y)
// CHECK-NEXT:      tile.pick %{{.*}} of (%y, %z)
// CHECK:           tile.wait %counters
// CHECK:           tile.store
// CHECK:           tile.atomic add {{.*}} order release
// CHECK:           tile.pace %counters
// CHECK-NOT:     tile.grid
func.func @halves(%x: !tile.view<64xf32>, %y: !tile.view<64xf32>, %z: !tile.view<64xf32>) {
  %c32 = arith.constant 32 : index
  %c64 = arith.constant 64 : index
  tile.grid "first" (%i) to (%c64) step (%c32) {
    %part = tile.load %x[%i] axes [0] : !tile.reg<32xf32>
    tile.store %part, %y[%i] axes [0]
  }
  tile.grid "second" (%i) to (%c64) step (%c32) {
    %part = tile.load %y[%i] axes [0] : !tile.reg<32xf32>
    tile.store %part, %z[%i] axes [0]
  }
  func.return
}

// -----

// The first temporary is dead when the third kernel starts, but no counter says so. It is not reused.
// CHECK-LABEL: @unordered
// CHECK:         %a = host.alloc
// CHECK-NEXT:    %b = host.alloc
func.func @unordered(%x: !tile.view<32xf32>, %y: !tile.view<32xf32>) {
  %c1 = arith.constant 1 : index
  %a = host.alloc () : !tile.view<32xf32>
  %b = host.alloc () : !tile.view<32xf32>
  tile.grid "to_a" (%i) to (%c1) step (%c1) {
    %all = tile.load %x[%i] axes [0] : !tile.reg<32xf32>
    tile.store %all, %a[%i] axes [0]
  }
  tile.grid "from_a" (%i) to (%c1) step (%c1) {
    %all = tile.load %a[%i] axes [0] : !tile.reg<32xf32>
    tile.store %all, %y[%i] axes [0]
  }
  tile.grid "to_b" (%i) to (%c1) step (%c1) {
    %all = tile.load %x[%i] axes [0] : !tile.reg<32xf32>
    tile.store %all, %b[%i] axes [0]
  }
  func.return
}

// -----

// Here the third kernel reads what the second wrote, so it follows every use of the first temporary.
// CHECK-LABEL: @ordered
// CHECK:         %a = host.alloc
// CHECK-NOT:     %b = host.alloc
func.func @ordered(%x: !tile.view<32xf32>, %y: !tile.view<32xf32>) {
  %c1 = arith.constant 1 : index
  %a = host.alloc () : !tile.view<32xf32>
  %b = host.alloc () : !tile.view<32xf32>
  tile.grid "to_a" (%i) to (%c1) step (%c1) {
    %all = tile.load %x[%i] axes [0] : !tile.reg<32xf32>
    tile.store %all, %a[%i] axes [0]
  }
  tile.grid "from_a" (%i) to (%c1) step (%c1) {
    %all = tile.load %a[%i] axes [0] : !tile.reg<32xf32>
    tile.store %all, %y[%i] axes [0]
  }
  tile.grid "to_b" (%i) to (%c1) step (%c1) {
    %all = tile.load %y[%i] axes [0] : !tile.reg<32xf32>
    tile.store %all, %b[%i] axes [0]
  }
  func.return
}

// -----

// A loop over kernels becomes stages, which differ only in the row that they copy.
// CHECK-LABEL: @loop
// CHECK-NOT:     scf.for
// CHECK:         tile.grid "merged_loop"
// CHECK:           %at = tile.load %table
// CHECK:           tile.store
// CHECK-NOT:       tile.store
func.func @loop(%x: !tile.view<3x32xf32>, %y: !tile.view<32xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  scf.for %row = %c0 to %c3 step %c1 {
    tile.grid "copy" (%i) to (%c1) step (%c1) {
      %all = tile.load %x[%row, %i] axes [1] : !tile.reg<32xf32>
      tile.store %all, %y[%i] axes [0]
    }
  }
  func.return
}
