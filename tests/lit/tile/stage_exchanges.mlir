// RUN: warploom-opt %s --split-input-file -p 'tile-assign-layouts,tile-stage-exchanges' | filecheck %s

// One partial result for each warp passes through shared memory.
// CHECK-LABEL: @across_warps
// CHECK:         tile.reduce max %t axis 1 groups 4 every 128
// CHECK:         tile.alloc "exchange" managed : !tile.shared<1x4xf32>
// CHECK:         tile.write
// CHECK-NEXT:    tile.read
// CHECK-NEXT:    %m = tile.reduce max
func.func @across_warps(%x_any: !tile.view<?x?xf32>, %y_any: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  %y = tile.assume %y_any unit 1 align 16 : !tile.view<?x?xf32>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<1x1024xf32>
    %m = tile.reduce max %t axis 1 : !tile.reg<1x1xf32>
    tile.store %m, %y[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// A slice that each thread already holds only renames registers. One that moves across threads needs memory.
// CHECK-LABEL: @slices
// CHECK:         %half = tile.slice
// CHECK:         tile.write %t
// CHECK:         %odd = tile.read
func.func @slices(%x_any: !tile.view<?x?xf32>, %y_any: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  %y = tile.assume %y_any unit 1 align 16 : !tile.view<?x?xf32>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<4x256xf32>
    %half = tile.slice %t at [0, 128] : !tile.reg<4x128xf32>
    %odd = tile.slice %t at [0, 1] : !tile.reg<4x128xf32>
    %s = tile.elementwise add %half, %odd : !tile.reg<4x128xf32>
    tile.store %s, %y[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// Each warp scans one segment of the row. One total for each warp passes through shared memory, and the slice
// of the last element moves no more than that.
// CHECK-LABEL: @scan_across_warps
// CHECK:         tile.scan add {{.*}} axis 2 : !tile.reg<1x4x1024xf32
// CHECK:         tile.alloc "exchange" managed : !tile.shared<1x1x4xf32>
// CHECK-NOT:     tile.alloc
// CHECK:         tile.store
// CHECK:         tile.alloc "exchange" managed : !tile.shared<1x4xf32>
// CHECK-NOT:     tile.alloc
func.func @scan_across_warps(%x_any: !tile.view<?x?xf32>, %y: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<1x4096xf32>
    %s = tile.scan add %t axis 1 : !tile.reg<1x4096xf32>
    tile.store %s, %x[%c0, %c0] axes [0, 1]
    %last = tile.slice %s at [0, 4095] : !tile.reg<1x1xf32>
    tile.store %last, %y[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// When each warp has its own row, neither the scan nor the slice needs shared memory.
// CHECK-LABEL: @scan_within_warps
// CHECK-NOT:     tile.alloc
// CHECK:         %s = tile.scan add %t axis 1
// CHECK-NOT:     tile.alloc
func.func @scan_within_warps(%x_any: !tile.view<?x?xf32>, %y: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<4x1000xf32>
    %s = tile.scan add %t axis 1 : !tile.reg<4x1000xf32>
    %last = tile.slice %s at [0, 999] : !tile.reg<4x1xf32>
    tile.store %last, %y[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// Pairs within a warp stay in registers. Those that span warps are read from a shared copy.
// CHECK-LABEL: @butterflies
// CHECK:         %near = tile.butterfly %t axis 0 mask 5
// CHECK:         tile.write %near, %exchange
// CHECK:         %far = tile.take %exchange
func.func @butterflies(%x_any: !tile.view<?xi32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 0 align 16 : !tile.view<?xi32>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %t = tile.load %x[%c0] axes [0] : !tile.reg<512xi32>
    %near = tile.butterfly %t axis 0 mask 5 : !tile.reg<512xi32>
    %far = tile.butterfly %near axis 0 mask 128 : !tile.reg<512xi32>
    tile.store %far, %x[%c0] axes [0]
  }
  func.return
}

// -----

// A histogram is counted in a shared tile that starts as zeros.
// CHECK-LABEL: @histogram
// CHECK:         tile.write
// CHECK-NEXT:    tile.count %t into %exchange
// CHECK:         %counts = tile.read %exchange
func.func @histogram(%x: !tile.view<?xi32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %t = tile.load %x[%c0] axes [0] : !tile.reg<512xi32>
    %counts = tile.histogram %t : !tile.reg<10xi32>
    tile.store %counts, %x[%c0] axes [0]
  }
  func.return
}
