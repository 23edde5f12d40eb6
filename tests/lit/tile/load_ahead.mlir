// RUN: warploom-opt %s --split-input-file -p 'tile-load-ahead' | filecheck %s

// An operand is loaded one iteration early, unless the kernel writes its array.
// CHECK-LABEL: @ahead
// CHECK:         tile.load %a[%c0, %c0]
// CHECK-NEXT:    scf.for
// CHECK-NEXT:      %y = tile.load %c[%c0, %k]
// CHECK-NEXT:      %[[NEXT:.*]] = arith.addi %k, %step
// CHECK-NEXT:      tile.load %a[%c0, %[[NEXT]]]
// CHECK-NEXT:      tile.matmul
func.func @ahead(%a: !tile.view<?x?xf32>, %c: !tile.view<?x?xf32>, %depth: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %step = arith.constant 16 : index
  %zero = arith.constant 0.0 : f32
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %zeros = tile.splat %zero : !tile.reg<64x64xf32>
    %sum = scf.for %k = %c0 to %depth step %step iter_args(%acc = %zeros) -> (!tile.reg<64x64xf32>) {
      %x = tile.load %a[%c0, %k] axes [0, 1] : !tile.reg<64x16xf32>
      %y = tile.load %c[%c0, %k] axes [1, 0] : !tile.reg<16x64xf32>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<64x64xf32>
      scf.yield %next : !tile.reg<64x64xf32>
    }
    tile.store %sum, %c[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// The operands of the tensor cores are left alone, because they run ahead through a ring buffer.
// CHECK-LABEL: @half
// CHECK-NOT:     tile.load
// CHECK:         scf.for
func.func @half(%a: !tile.view<?x?xbf16>, %c: !tile.view<?x?xf32>, %depth: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %step = arith.constant 16 : index
  %zero = arith.constant 0.0 : f32
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %zeros = tile.splat %zero : !tile.reg<64x64xf32>
    %sum = scf.for %k = %c0 to %depth step %step iter_args(%acc = %zeros) -> (!tile.reg<64x64xf32>) {
      %x = tile.load %a[%c0, %k] axes [0, 1] : !tile.reg<64x16xbf16>
      %y = tile.load %a[%c0, %k] axes [1, 0] : !tile.reg<16x64xbf16>
      %next = tile.matmul %x, %y plus %acc : !tile.reg<64x64xf32>
      scf.yield %next : !tile.reg<64x64xf32>
    }
    tile.store %sum, %c[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// With three stages, a loop with no matmul loads two iterations at a time, but not from an array that it writes.
// CHECK-LABEL: @no_matmul
// CHECK-COUNT-2: tile.load %x
// CHECK:         scf.for
// CHECK-COUNT-2: tile.load %x
// CHECK:         tile.load %y
// CHECK:         tile.store
// CHECK-NOT:     scf.if
// CHECK:         tile.load %y
// CHECK:         scf.yield
// CHECK:         scf.if
// CHECK-NEXT:      tile.load %y
func.func @no_matmul(%x: !tile.view<?xf32>, %y: !tile.view<?xf32>, %length: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %step = arith.constant 128 : index
  host.launch "k" blocks %c1 warps 4 stages 3 attributes {schedule = #schedule.launch<managed>} {
    scf.for %i = %c0 to %length step %step {
      %a = tile.load %x[%i] axes [0] : !tile.reg<128xf32>
      %b = tile.load %y[%i] axes [0] : !tile.reg<128xf32>
      %sum = tile.elementwise add %a, %b : !tile.reg<128xf32>
      tile.store %sum, %y[%i] axes [0]
    }
  }
  func.return
}

// -----

// A recurrence loads its gate one iteration early, but never that of an iteration past the end.
// CHECK-LABEL: @recurrence
// CHECK:         tile.gather %gates[%c0]
// CHECK-NEXT:    scf.for
// CHECK:           %[[NEXT:.*]] = tile.elementwise select
// CHECK-NEXT:      tile.gather %gates[%[[NEXT]]]
// CHECK-NEXT:      tile.load %a
func.func @recurrence(%a: !tile.view<?x?xbf16>, %gates: !tile.view<?xf32>, %c: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %zero = arith.constant 0.0 : f32
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %zeros = tile.splat %zero : !tile.reg<64x64xf32>
    %last = scf.for %k = %c0 to %c4 step %c1 iter_args(%state = %zeros) -> (!tile.reg<64x64xf32>) {
      %x = tile.load %a[%c0, %k] axes [0, 1] : !tile.reg<64x64xbf16>
      tile.store %state, %c[%k, %c0] axes [0, 1]
      %gate = tile.gather %gates[%k] : f32
      %kept = tile.elementwise mul %state, %gate : !tile.reg<64x64xf32>
      %next = tile.matmul %x, %x plus %kept : !tile.reg<64x64xf32>
      scf.yield %next : !tile.reg<64x64xf32>
    }
  }
  func.return
}
