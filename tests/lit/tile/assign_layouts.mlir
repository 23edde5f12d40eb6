// RUN: warploom-opt %s --split-input-file --verify-diagnostics -p 'tile-assign-layouts' | filecheck %s

// Each thread loads 16 bytes at a time, and each warp has rows of its own.
// CHECK:         [[TILE:#layout.]] = #tile.layout<reg = [4:d1*1, 2:d1*128], lane = [32:d1*4], warp = [4:d0*1]>
// CHECK:         [[ROWS:#layout.]] = #tile.layout<reg = [], lane = [32:all], warp = [4:d0*1]>
// CHECK:         tile.load {{.*}} [[TILE]]>
// CHECK-NEXT:    tile.reduce {{.*}} [[ROWS]]>
func.func @rows(%x_any: !tile.view<?x?xf32>, %y_any: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  %y = tile.assume %y_any unit 1 align 16 : !tile.view<?x?xf32>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<4x256xf32>
    %m = tile.reduce max %t axis 1 : !tile.reg<4x1xf32>
    tile.store %m, %y[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// Accesses along different axes get one layout of small patches, so no exchange is needed.
// CHECK:         #tile.layout<reg = [4:d0*1, 4:d1*1,
// CHECK-NOT:     tile.relayout
// CHECK:         func.return
func.func @transposed(%x_any: !tile.view<?x?xf32>, %y_any: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  %y = tile.assume %y_any unit 1 align 16 : !tile.view<?x?xf32>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf32>
    tile.store %t, %y[%c0, %c0] axes [1, 0]
  }
  func.return
}

// -----

// Coordinates that are needed in two layouts are computed twice.
// CHECK-LABEL: @coordinates
// CHECK-COUNT-2: tile.iota
// CHECK-NOT:     tile.relayout
// CHECK:         func.return
func.func @coordinates(%x_any: !tile.view<?x?xi32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xi32>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %n = tile.iota 0 : !tile.reg<64xi32>
    %row = tile.reshape %n : !tile.reg<1x64xi32>
    %column = tile.reshape %n : !tile.reg<64x1xi32>
    %a = tile.broadcast %row : !tile.reg<64x64xi32>
    %b = tile.broadcast %column : !tile.reg<64x64xi32>
    %s = tile.elementwise add %a, %b : !tile.reg<64x64xi32>
    tile.store %s, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}
