// RUN: warploom-opt %s --split-input-file -p 'async-allocate-shared,async-insert-fences' | filecheck %s

// Two buffers at the same address conflict as if they were one.
// CHECK-LABEL: @reuse
// CHECK:         tile.fetch
// CHECK-NEXT:    warp.sync role
// CHECK-NEXT:    tile.flush
// CHECK-NEXT:    tile.alloc
// CHECK-NEXT:    warp.sync role
// CHECK-NEXT:    tile.fetch
func.func @reuse(%x: !tile.view<?x?xf32>, %y: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 {
    %first = tile.alloc "first" managed : !tile.shared<64x64xf32>
    tile.fetch %x[%c0, %c0] axes [0, 1] into %first
    tile.flush %first into %y[%c0, %c0] axes [0, 1]
    %second = tile.alloc "second" managed : !tile.shared<64x64xf32>
    tile.fetch %x[%c0, %c0] axes [0, 1] into %second
    tile.flush %second into %y[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// Races in the author's own buffers are left for the checker to report.
// CHECK-LABEL: @authors_own
// CHECK-NOT:     warp.sync
// CHECK:         func.return
func.func @authors_own(%x: !tile.view<?x?xf32>, %y: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 {
    %own = tile.alloc "own" : !tile.shared<64x64xf32>
    tile.fetch %x[%c0, %c0] axes [0, 1] into %own
    tile.flush %own into %y[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// The tensor cores read what threads wrote, which needs one proxy fence, before the loop.
// CHECK-LABEL: @proxy
// CHECK:         async_copy.fence
// CHECK-NEXT:    warp.sync role
// CHECK-NEXT:    scf.for
// CHECK-NOT:     warp.sync
// CHECK:         func.return
func.func @proxy(%x: !tile.view<?x?xbf16>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  host.launch "k" blocks %c1 warps 4 {
    %s = tile.alloc "s" managed : !tile.shared<64x64xbf16, panels 128 along 1>
    tile.fetch %x[%c0, %c0] axes [0, 1] into %s
    %d = mma.descriptor %s : !mma.descriptor<64x64xbf16>
    scf.for %k = %c0 to %c4 step %c1 {
      mma.fence
      %p = mma.wgmma %d, %d : !tile.reg<64x64xf32>
      mma.commit
      mma.wait pending 0
    }
  }
  func.return
}

// -----

// All the threads of a block see that block's earlier stores.
// CHECK-LABEL: @global
// CHECK:         tile.store
// CHECK-NEXT:    warp.sync role
// CHECK-NEXT:    tile.load
func.func @global(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %v = tile.load %x[%c0, %c0] axes [] : f32
    tile.store %v, %x[%c0, %c1] axes []
    %w = tile.load %x[%c0, %c1] axes [] : f32
    tile.print "{}" (%w)
  }
  func.return
}

// -----

// A release follows all the block's earlier accesses, and an acquire precedes all its later ones. Only
// atomics that commute need no barrier between them.
// CHECK-LABEL: @ordered
// CHECK:         tile.store
// CHECK-NEXT:    warp.sync role
// CHECK-NEXT:    order acq_rel
// CHECK-NEXT:    warp.sync role
// CHECK-NEXT:    tile.atomic add
// CHECK-NEXT:    combine add
// CHECK-NEXT:    warp.sync role
// CHECK-NEXT:    tile.atomic max
func.func @ordered(%x: !tile.view<?xi32>, %flag: !tile.view<?xi32>, %sums: !tile.view<?xi32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    tile.store %one, %x[%c0] axes []
    %a = tile.atomic add %one, %flag[%c0] order acq_rel : i32
    %b = tile.atomic add %one, %sums[%c0] order relaxed : i32
    tile.store %one, %sums[%c0] axes [] combine add
    %c = tile.atomic max %one, %sums[%c0] order relaxed : i32
  }
  func.return
}
