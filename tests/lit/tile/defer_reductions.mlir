// RUN: warploom-opt %s --split-input-file -p 'tile-assign-layouts,tile-defer-sums' | filecheck %s

// Each lane keeps its own partial sum until the loop ends.
// CHECK-LABEL: @running
// CHECK:         tile.reduce add %t axis 1 groups 32 every 4
// CHECK:         scf.yield
// CHECK-NEXT:    }
// CHECK-NEXT:    tile.reduce add %total axis 1 :
func.func @running(%x_any: !tile.view<?x?xf32>, %y_any: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c256 = arith.constant 256 : index
  %c1024 = arith.constant 1024 : index
  %zero = arith.constant 0.0 : f32
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  %y = tile.assume %y_any unit 1 align 16 : !tile.view<?x?xf32>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %zeros = tile.splat %zero : !tile.reg<4x1xf32>
    %total = scf.for %k = %c0 to %c1024 step %c256 iter_args(%sum = %zeros) -> (!tile.reg<4x1xf32>) {
      %t = tile.load %x[%c0, %k] axes [0, 1] : !tile.reg<4x256xf32>
      %part = tile.reduce add %t axis 1 : !tile.reg<4x1xf32>
      %next = tile.elementwise add %sum, %part : !tile.reg<4x1xf32>
      scf.yield %next : !tile.reg<4x1xf32>
    }
    tile.store %total, %y[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// A sum that another op reads inside the loop must be complete in every iteration.
// CHECK-LABEL: @watched
// CHECK-NOT:     groups
// CHECK:         func.return
func.func @watched(%x_any: !tile.view<?x?xf32>, %y_any: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c256 = arith.constant 256 : index
  %c1024 = arith.constant 1024 : index
  %zero = arith.constant 0.0 : f32
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  %y = tile.assume %y_any unit 1 align 16 : !tile.view<?x?xf32>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %zeros = tile.splat %zero : !tile.reg<4x1xf32>
    %total = scf.for %k = %c0 to %c1024 step %c256 iter_args(%sum = %zeros) -> (!tile.reg<4x1xf32>) {
      %t = tile.load %x[%c0, %k] axes [0, 1] : !tile.reg<4x256xf32>
      %part = tile.reduce add %t axis 1 : !tile.reg<4x1xf32>
      %next = tile.elementwise add %sum, %part : !tile.reg<4x1xf32>
      tile.store %next, %y[%c0, %k] axes [0, 1]
      scf.yield %next : !tile.reg<4x1xf32>
    }
    tile.store %total, %y[%c0, %c0] axes [0, 1]
  }
  func.return
}
