// One transpose through shared memory, three ways, at the `async` level with every layout spelled out.
//
// A warp writes rows of a 32 x 32 tile and reads its columns. In a plain tile a column lies in the same banks,
// so eight lanes conflict. Padding each row, or swizzling it, spreads the column over all the banks.
//
//     warploom-explain examples/transposes.mlir --entry plain -o plain.html

#rows = #tile.layout<reg = [8:d0*4], lane = [32:d1*1], warp = [4:d0*1]>
#columns = #tile.layout<reg = [4:d1*1, 2:d1*16], lane = [32:d0*1], warp = [4:d1*4]>
#flipped = #tile.layout<reg = [4:d0*1, 2:d0*16], lane = [32:d1*1], warp = [4:d0*4]>

func.func @plain(%x: !tile.view<1024x1024xf32>) -> !tile.view<1024x1024xf32> {
  %c0 = arith.constant 0 : index
  %c32 = arith.constant 32 : index
  %blocks = arith.constant 1024 : index
  %y = host.alloc () : !tile.view<1024x1024xf32>
  host.launch "plain" blocks %blocks warps 4 {
    %tile = tile.alloc "tile" : !tile.shared<32x32xf32>
    %block = warp.block
    %number = arith.index_cast %block : i32 to index
    %row = arith.divsi %number, %c32 : index
    %column = arith.remsi %number, %c32 : index
    %i = arith.muli %row, %c32 : index
    %j = arith.muli %column, %c32 : index
    %rows = tile.load %x[%i, %j] axes [0, 1] : !tile.reg<32x32xf32, #rows>
    tile.write %rows, %tile[%c0, %c0]
    warp.sync role
    %columns = tile.read %tile[%c0, %c0] : !tile.reg<32x32xf32, #columns>
    %flipped = tile.transpose %columns order [1, 0] : !tile.reg<32x32xf32, #flipped>
    tile.store %flipped, %y[%j, %i] axes [0, 1]
  }
  func.return %y : !tile.view<1024x1024xf32>
}

func.func @padded(%x: !tile.view<1024x1024xf32>) -> !tile.view<1024x1024xf32> {
  %c0 = arith.constant 0 : index
  %c32 = arith.constant 32 : index
  %blocks = arith.constant 1024 : index
  %y = host.alloc () : !tile.view<1024x1024xf32>
  host.launch "padded" blocks %blocks warps 4 {
    %tile = tile.alloc "tile" : !tile.shared<32x36xf32>
    %block = warp.block
    %number = arith.index_cast %block : i32 to index
    %row = arith.divsi %number, %c32 : index
    %column = arith.remsi %number, %c32 : index
    %i = arith.muli %row, %c32 : index
    %j = arith.muli %column, %c32 : index
    %rows = tile.load %x[%i, %j] axes [0, 1] : !tile.reg<32x32xf32, #rows>
    tile.write %rows, %tile[%c0, %c0]
    warp.sync role
    %columns = tile.read %tile[%c0, %c0] : !tile.reg<32x32xf32, #columns>
    %flipped = tile.transpose %columns order [1, 0] : !tile.reg<32x32xf32, #flipped>
    tile.store %flipped, %y[%j, %i] axes [0, 1]
  }
  func.return %y : !tile.view<1024x1024xf32>
}

func.func @swizzled(%x: !tile.view<1024x1024xf32>) -> !tile.view<1024x1024xf32> {
  %c0 = arith.constant 0 : index
  %c32 = arith.constant 32 : index
  %blocks = arith.constant 1024 : index
  %y = host.alloc () : !tile.view<1024x1024xf32>
  host.launch "swizzled" blocks %blocks warps 4 {
    %tile = tile.alloc "tile" : !tile.shared<32x32xf32, panels 128 along 1>
    %block = warp.block
    %number = arith.index_cast %block : i32 to index
    %row = arith.divsi %number, %c32 : index
    %column = arith.remsi %number, %c32 : index
    %i = arith.muli %row, %c32 : index
    %j = arith.muli %column, %c32 : index
    %rows = tile.load %x[%i, %j] axes [0, 1] : !tile.reg<32x32xf32, #rows>
    tile.write %rows, %tile[%c0, %c0]
    warp.sync role
    %columns = tile.read %tile[%c0, %c0] : !tile.reg<32x32xf32, #columns>
    %flipped = tile.transpose %columns order [1, 0] : !tile.reg<32x32xf32, #flipped>
    tile.store %flipped, %y[%j, %i] axes [0, 1]
  }
  func.return %y : !tile.view<1024x1024xf32>
}
