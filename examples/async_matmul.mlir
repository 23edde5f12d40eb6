// A warp-specialised matmul, written by hand at the `async` level. docs/debugging.md plants bugs in it.
//
// Each block computes 128 x 128 of the result. One thread loads tiles of A and B into a two-stage ring buffer
// by TMA, and eight warps multiply them. `full` says that a slot is loaded, and `empty` that it was read.
// The compiler chooses the register layouts and places the buffers. It leaves the synchronisation alone.

func.func @matmul(%a: !tile.view<256x512xbf16>, %b: !tile.view<512x256xbf16>) -> !tile.view<256x256xf32> {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %c512 = arith.constant 512 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %c = host.alloc () : !tile.view<256x256xf32>
  %a_map = async_copy.tensor_map %a : !async_copy.map<128x64xbf16>
  %b_map = async_copy.tensor_map %b : !async_copy.map<64x64xbf16>

  host.launch "matmul" blocks %c4 warps 12 {
    %a_ring = tile.alloc "a" slots 2 : !tile.shared<128x64xbf16, panels 128 along 1>
    %b_ring = tile.alloc "b" slots 2 : !tile.shared<64x128xbf16, panels 128 along 1>
    %full = mbarrier.alloc "full" slots 2
    %empty = mbarrier.alloc "empty" slots 2
    mbarrier.init %full arrivals 1
    mbarrier.init %empty arrivals 8
    warp.sync role

    %block = warp.block
    %number = arith.index_cast %block : i32 to index
    %row = arith.divsi %number, %c2 : index
    %column = arith.remsi %number, %c2 : index
    %i = arith.muli %row, %c128 : index
    %j = arith.muli %column, %c128 : index

    warp.role "load" warps 4 registers 40 single {
      // A new barrier lets parity 1 pass, so the first trip round the ring does not wait.
      %last:2 = scf.for %k = %c0 to %c512 step %c64 iter_args(%slot = %zero, %parity = %one) -> (i32, i32) {
        mbarrier.wait %empty[%slot] parity %parity
        mbarrier.arrive %full[%slot] per role expect 32768
        %a_slot = tile.slot %a_ring[%slot] : !tile.shared<128x64xbf16, panels 128 along 1>
        %b_slot = tile.slot %b_ring[%slot] : !tile.shared<64x128xbf16, panels 128 along 1>
        %j_right = arith.addi %j, %c64 : index
        async_copy.load %a_map[%i, %k] into %a_slot[%c0, %c0] signal %full[%slot]
        async_copy.load %b_map[%k, %j] into %b_slot[%c0, %c0] signal %full[%slot]
        async_copy.load %b_map[%k, %j_right] into %b_slot[%c0, %c64] signal %full[%slot]
        %next_slot = arith.xori %slot, %one : i32
        %next_parity = arith.xori %parity, %slot : i32  // It flips when the ring wraps, after slot 1.
        scf.yield %next_slot, %next_parity : i32, i32
      }
    }

    warp.role "compute" warps 8 registers 232 {
      %nothing = arith.constant 0.0 : f32
      %zeros = tile.splat %nothing : !tile.reg<128x128xf32>
      %total, %last:2 = scf.for %k = %c0 to %c512 step %c64
          iter_args(%sum = %zeros, %slot = %zero, %parity = %zero) -> (!tile.reg<128x128xf32>, i32, i32) {
        mbarrier.wait %full[%slot] parity %parity
        %a_slot = tile.slot %a_ring[%slot] : !tile.shared<128x64xbf16, panels 128 along 1>
        %b_slot = tile.slot %b_ring[%slot] : !tile.shared<64x128xbf16, panels 128 along 1>
        %left = mma.descriptor %a_slot : !mma.descriptor<128x64xbf16>
        %right = mma.descriptor %b_slot : !mma.descriptor<64x128xbf16>
        mma.fence
        %next_sum = mma.wgmma %left, %right plus %sum : !tile.reg<128x128xf32>
        mma.commit
        mma.wait pending 0
        mbarrier.arrive %empty[%slot] per warp
        %next_slot = arith.xori %slot, %one : i32
        %next_parity = arith.xori %parity, %slot : i32
        scf.yield %next_sum, %next_slot, %next_parity : !tile.reg<128x128xf32>, i32, i32
      }
      tile.store %total, %c[%i, %j] axes [0, 1]
    }
  }
  func.return %c : !tile.view<256x256xf32>
}
