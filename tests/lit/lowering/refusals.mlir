// RUN: warploom-opt %s -p async-to-ptx --split-input-file --verify-diagnostics | filecheck %s

// The lowering makes no decision that belongs to an earlier pass.

// CHECK: refusals.mlir:8:5: !tile.reg<32xi32> has no layout; run lower-to-async first
func.func @no_layout(%n: index) {
  host.launch "k" blocks %n warps 1 {
    %x = tile.iota 0 : !tile.reg<32xi32>
  }
  func.return
}

// -----

// CHECK: this layout is for 1 warps, and 2 run the op
func.func @other_warps(%n: index) {
  host.launch "k" blocks %n warps 2 {
    %x = tile.iota 0 : !tile.reg<32xi32, #tile.layout<reg = [], lane = [32:d0*1], warp = []>>
  }
  func.return
}

// -----

// CHECK: 'buffer' has no place in shared memory; run async-allocate-shared first
func.func @no_offset(%n: index) {
  host.launch "k" blocks %n warps 1 {
    %x = tile.alloc "buffer" : !tile.shared<32xi32>
  }
  func.return
}

// -----

// CHECK: the kernel needs 262144 bytes of shared memory, and a block has 232448
func.func @too_much(%n: index) {
  host.launch "k" blocks %n warps 1 {
    %x = tile.alloc "buffer" offset 0 : !tile.shared<65536xi32>
  }
  func.return
}

// -----

// CHECK: tile.relayout moves elements between threads; send them through shared memory
func.func @crossing(%n: index) {
  host.launch "k" blocks %n warps 1 {
    %x = tile.iota 0 : !tile.reg<64xi32, #tile.layout<reg = [2:d0*1], lane = [32:d0*2], warp = []>>
    %y = tile.relayout %x : !tile.reg<64xi32, #tile.layout<reg = [2:d0*32], lane = [32:d0*1], warp = []>>
  }
  func.return
}

// -----

// CHECK: tile.reduce runs across warps or changes layout
func.func @across_warps(%n: index) {
  host.launch "k" blocks %n warps 2 {
    %x = tile.iota 0 : !tile.reg<64xi32, #tile.layout<reg = [], lane = [32:d0*1], warp = [2:d0*32]>>
    %y = tile.reduce add %x axis 0 : !tile.reg<1xi32, #tile.layout<reg = [], lane = [32:all], warp = [2:all]>>
  }
  func.return
}

// -----

// CHECK: passes arguments of [8] bytes, but @k takes [4]
ptx.kernel @k parameters [4] threads 32 cluster 1 shared 0 {}
func.func @other_size(%n: index) {
  ptx.launch @k blocks %n (%n : index)
  func.return
}
