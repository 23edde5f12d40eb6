// Kinds of program that the exporter's corpus lacks. Each must compile to what the graph interpreter gives.
func.func @convolution(%x: tensor<2x9x11x5xf16>, %w: tensor<3x2x5x12xf16>, %y: tensor<2x5x12x12xf32>) -> tensor<2x5x12x12xf32> {
  %zero = arith.constant 0.0 : f16
  %p = tensor.pad %x low[0, 1, 2, 0] high[0, 1, 1, 0] {
  ^bb0(%a: index, %b: index, %c: index, %d: index):
    tensor.yield %zero : f16
  } : tensor<2x9x11x5xf16> to tensor<2x11x14x5xf16>
  %r = linalg.conv_2d_nhwc_hwcf {strides = dense<[2, 1]> : tensor<2xi64>, dilations = dense<[1, 2]> : tensor<2xi64>}
      ins(%p, %w : tensor<2x11x14x5xf16>, tensor<3x2x5x12xf16>) outs(%y : tensor<2x5x12x12xf32>) -> tensor<2x5x12x12xf32>
  return %r : tensor<2x5x12x12xf32>
}
// -----
func.func @wide_convolution(%x: tensor<?x72x67xbf16>, %w: tensor<16x72x3xbf16>, %y: tensor<?x16x65xf32>) -> tensor<?x16x65xf32> {
  %r = linalg.conv_1d_ncw_fcw ins(%x, %w : tensor<?x72x67xbf16>, tensor<16x72x3xbf16>) outs(%y : tensor<?x16x65xf32>) -> tensor<?x16x65xf32>
  return %r : tensor<?x16x65xf32>
}
// -----
func.func @narrow_accumulators(%a: tensor<20x30xf16>, %c: tensor<20x20xf16>, %i: tensor<20x30xi8>, %k: tensor<20x20xi8>) -> (tensor<20x20xf16>, tensor<20x20xi8>) {
  %r = linalg.matmul_transpose_b ins(%a, %a : tensor<20x30xf16>, tensor<20x30xf16>) outs(%c : tensor<20x20xf16>) -> tensor<20x20xf16>
  %s = linalg.matmul_transpose_b ins(%i, %i : tensor<20x30xi8>, tensor<20x30xi8>) outs(%k : tensor<20x20xi8>) -> tensor<20x20xi8>
  return %r, %s : tensor<20x20xf16>, tensor<20x20xi8>
}
// -----
func.func @masked_attention(%q: tensor<2x?x16xf16>, %k: tensor<2x140x16xf16>, %mask: tensor<2x?x140xi1>, %o: tensor<2x?x16xf16>) -> tensor<2x?x16xf16> {
  %r = tm_tensor.attention ins(%q, %k, %k, %mask : tensor<2x?x16xf16>, tensor<2x140x16xf16>, tensor<2x140x16xf16>, tensor<2x?x140xi1>)
      outs(%o : tensor<2x?x16xf16>) -> tensor<2x?x16xf16>
  return %r : tensor<2x?x16xf16>
}
// -----
func.func @scans(%x: tensor<?x5xi32>, %start: tensor<5xi32>) -> (tensor<?x5xi32>, tensor<5xi32>, tensor<?x5xi32>) {
  %sums, %last = tm_tensor.scan dimension(0) inclusive(false) ins(%x : tensor<?x5xi32>) outs(%x, %start : tensor<?x5xi32>, tensor<5xi32>) {
  ^bb0(%running: i32, %element: i32):
    %next = arith.addi %running, %element : i32
    tm_tensor.yield %next : i32
  } -> tensor<?x5xi32>, tensor<5xi32>
  %odd, %unused = tm_tensor.scan dimension(0) inclusive(true) ins(%x : tensor<?x5xi32>) outs(%x, %start : tensor<?x5xi32>, tensor<5xi32>) {
  ^bb0(%running: i32, %element: i32):
    %next = arith.subi %element, %running : i32
    tm_tensor.yield %next : i32
  } -> tensor<?x5xi32>, tensor<5xi32>
  return %sums, %last, %odd : tensor<?x5xi32>, tensor<5xi32>, tensor<?x5xi32>
}
// -----
func.func @positions(%x: tensor<6x9xf32>) -> (tensor<6xf32>, tensor<6xi32>, tensor<6xf32>, tensor<6xi32>) {
  %low = arith.constant dense<-0.5> : tensor<6xf32>
  %none = arith.constant dense<-1> : tensor<6xi32>
  %r:4 = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>,
                                          affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<6x9xf32>) outs(%low, %none, %low, %none : tensor<6xf32>, tensor<6xi32>, tensor<6xf32>, tensor<6xi32>) {
  ^bb0(%in: f32, %top: f32, %where: i32, %least: f32, %there: i32):
    %j = linalg.index 1 : index
    %here = arith.index_cast %j : index to i32
    %above = arith.cmpf ogt, %in, %top : f32
    %0 = arith.maximumf %in, %top : f32
    %1 = arith.select %above, %here, %where : i32
    %below = arith.cmpf olt, %in, %least : f32
    %2 = arith.select %below, %in, %least : f32
    %3 = arith.select %below, %here, %there : i32
    linalg.yield %0, %1, %2, %3 : f32, i32, f32, i32
  } -> (tensor<6xf32>, tensor<6xi32>, tensor<6xf32>, tensor<6xi32>)
  return %r#0, %r#1, %r#2, %r#3 : tensor<6xf32>, tensor<6xi32>, tensor<6xf32>, tensor<6xi32>
}
// -----
func.func @control_flow_in_a_body(%x: tensor<9xf32>, %i: tensor<9xi64>) -> tensor<9xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %r = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%i : tensor<9xi64>) outs(%x : tensor<9xf32>) {
  ^bb0(%shift: i64, %old: f32):
    %here = linalg.index 0 : index
    %by = arith.index_cast %shift : i64 to index
    %there = arith.addi %here, %by : index
    %exists = arith.cmpi ult, %there, %c9 : index
    %first = scf.if %exists -> f32 {
      %v = tensor.extract %x[%there] : tensor<9xf32>
      scf.yield %v : f32
    } else {
      scf.yield %old : f32
    }
    %folded = scf.for %k = %c0 to %here step %c1 iter_args(%so_far = %first) -> f32 {
      %v = tensor.extract %x[%k] : tensor<9xf32>
      %next = arith.subf %v, %so_far : f32
      scf.yield %next : f32
    }
    linalg.yield %folded : f32
  } -> tensor<9xf32>
  return %r : tensor<9xf32>
}
// -----
func.func @swapping_loop(%a: tensor<?x12xf32>, %b: tensor<?x12xf32>, %w: tensor<12x12xf32>, %n: index) -> (tensor<?x12xf32>, tensor<?x12xf32>, f32, index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1.0 : f32
  %r:4 = scf.for %i = %c0 to %n step %c1 iter_args(%x = %a, %y = %b, %total = %one, %count = %c1) -> (tensor<?x12xf32>, tensor<?x12xf32>, f32, index) {
    %next = linalg.matmul ins(%x, %w : tensor<?x12xf32>, tensor<12x12xf32>) outs(%y : tensor<?x12xf32>) -> tensor<?x12xf32>
    %corner = tensor.extract %x[%i, %count] : tensor<?x12xf32>
    %sum = arith.addf %total, %corner : f32
    %doubled = arith.addi %count, %count : index
    scf.yield %next, %x, %sum, %doubled : tensor<?x12xf32>, tensor<?x12xf32>, f32, index
  }
  return %r#0, %r#1, %r#2, %r#3 : tensor<?x12xf32>, tensor<?x12xf32>, f32, index
}
// -----
func.func @branch(%x: tensor<?xf32>, %n: i32) -> (tensor<?xf32>, i32) {
  %two = arith.constant 2 : i32
  %many = arith.cmpi sgt, %n, %two : i32
  %squares = arith.mulf %x, %x : tensor<?xf32>
  %r:2 = scf.if %many -> (tensor<?xf32>, i32) {
    %e = math.exp %squares : tensor<?xf32>
    scf.yield %e, %two : tensor<?xf32>, i32
  } else {
    scf.yield %x, %n : tensor<?xf32>, i32
  }
  return %r#0, %r#1 : tensor<?xf32>, i32
}
// -----
func.func @slices(%x: tensor<?x20xf32>, %part: tensor<6xf32>, %at: index, %v: f32) -> (tensor<?x20xf32>, tensor<?x20xf32>, tensor<2x2xf32>) {
  %c1 = arith.constant 1 : index
  %0 = tensor.insert_slice %part into %x[%at, 2] [1, 6] [1, 3] : tensor<6xf32> into tensor<?x20xf32>
  %1 = tensor.insert %v into %0[%c1, %at] : tensor<?x20xf32>
  %e = tensor.extract %1[%at, %c1] : tensor<?x20xf32>
  %2 = tensor.from_elements %e, %v, %v, %e : tensor<2x2xf32>
  return %1, %x, %2 : tensor<?x20xf32>, tensor<?x20xf32>, tensor<2x2xf32>
}
// -----
func.func @transposed_in_place(%x: memref<40x40xf32>, %y: memref<40x40xf32>) {
  %t = memref.alloc() : memref<40x40xf32>
  linalg.transpose ins(%x : memref<40x40xf32>) outs(%t : memref<40x40xf32>) permutation = [1, 0]
  memref.copy %y, %x : memref<40x40xf32> to memref<40x40xf32>
  linalg.matmul ins(%t, %x : memref<40x40xf32>, memref<40x40xf32>) outs(%y : memref<40x40xf32>)
  memref.dealloc %t : memref<40x40xf32>
  return
}
// -----
func.func @rows_in_place(%x: memref<?x8xf32>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %above = memref.subview %x[%i, 0] [1, 8] [1, 1] : memref<?x8xf32> to memref<8xf32, strided<[1], offset: ?>>
    %below = memref.subview %x[%j, 0] [1, 8] [1, 1] : memref<?x8xf32> to memref<8xf32, strided<[1], offset: ?>>
    linalg.add ins(%above, %below : memref<8xf32, strided<[1], offset: ?>>, memref<8xf32, strided<[1], offset: ?>>)
        outs(%below : memref<8xf32, strided<[1], offset: ?>>)
  }
  %v = memref.load %x[%n, %c1] : memref<?x8xf32>
  memref.store %v, %x[%c0, %c0] : memref<?x8xf32>
  return
}
// -----
func.func @assertions(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %c100 = arith.constant 100 : index
  %zero = arith.constant 0.0 : f32
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %few = arith.cmpi sle, %n, %c100 : index
  cf.assert %few, "too many elements"
  %first = tensor.extract %y[%c0] : tensor<?xf32>
  %fine = arith.cmpf ogt, %first, %zero : f32
  cf.assert %fine, "the first must be positive"
  %unused = linalg.map ins(%x : tensor<?xf32>) outs(%y : tensor<?xf32>) (%v: f32) {
    %positive = arith.cmpf ogt, %v, %zero : f32
    cf.assert %positive, "each must be positive"
    linalg.yield %v : f32
  }
  return %y : tensor<?xf32>
}
// -----
func.func @regrouping(%x: tensor<?x?x6xf32>, %y: tensor<?x?x6xf32>) -> (tensor<?x6xf32>, tensor<0x3xf32>) {
  %joined = tensor.concat dim(1) %x, %y, %x : (tensor<?x?x6xf32>, tensor<?x?x6xf32>, tensor<?x?x6xf32>) -> tensor<?x?x6xf32>
  %flat = tensor.collapse_shape %joined [[0, 1], [2]] : tensor<?x?x6xf32> into tensor<?x6xf32>
  %nothing = tensor.empty() : tensor<0x3xf32>
  return %flat, %nothing : tensor<?x6xf32>, tensor<0x3xf32>
}

// -----

func.func @slice_at_a_position(%position: tensor<index>, %x: tensor<10x16xf16>, %w: tensor<16x24xf16>,
                               %c: tensor<2x24xf32>) -> (tensor<2x24xf32>, tensor<10x16xf16>) {
  %at = tensor.extract %position[] : tensor<index>
  %rows = tensor.extract_slice %x[%at, 0] [2, 16] [1, 1] : tensor<10x16xf16> to tensor<2x16xf16>
  %y = linalg.matmul ins(%rows, %w : tensor<2x16xf16>, tensor<16x24xf16>) outs(%c : tensor<2x24xf32>) -> tensor<2x24xf32>
  %z = tensor.insert_slice %rows into %x[%at, 0] [2, 16] [3, 1] : tensor<2x16xf16> into tensor<10x16xf16>
  return %y, %z : tensor<2x24xf32>, tensor<10x16xf16>
}

// -----

func.func @cache_update(%position: memref<index>, %cache: memref<?x8xf32>, %new: memref<2x8xf32>) {
  %at = memref.load %position[] : memref<index>
  %rows = memref.subview %cache[%at, 0] [2, 8] [1, 1] : memref<?x8xf32> to memref<2x8xf32, strided<[8, 1], offset: ?>>
  memref.copy %new, %rows : memref<2x8xf32> to memref<2x8xf32, strided<[8, 1], offset: ?>>
  return
}
