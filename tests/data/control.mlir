func.func @fibonacci(%a: tensor<50xf32>, %b: tensor<50xf32>, %m: memref<50xf32>, %n: index)
    -> (tensor<50xf32>, tensor<50xf32>) {
  %c1 = arith.constant 1 : index
  %c0 = arith.constant 0 : index
  %r:3 = scf.while (%i = %n, %x = %a, %y = %b)
      : (index, tensor<50xf32>, tensor<50xf32>) -> (tensor<50xf32>, index, tensor<50xf32>) {
    %go = arith.cmpi sgt, %i, %c0 : index
    %s = arith.addf %x, %y : tensor<50xf32>
    linalg.add ins(%m, %m : memref<50xf32>, memref<50xf32>) outs(%m : memref<50xf32>)
    scf.condition(%go) %s, %i, %x : tensor<50xf32>, index, tensor<50xf32>
  } do {
  ^bb0(%x: tensor<50xf32>, %i: index, %y: tensor<50xf32>):
    %h = arith.subi %i, %c1 : index
    scf.yield %h, %x, %y : index, tensor<50xf32>, tensor<50xf32>
  }
  return %r#0, %r#2 : tensor<50xf32>, tensor<50xf32>
}

// -----
func.func @halvings(%x: tensor<?xf32>, %n: i32) -> (tensor<?xf32>, i32) {
  %c1 = arith.constant 1 : i32
  %c0 = arith.constant 0 : i32
  %r:3 = scf.while (%t = %x, %k = %n, %s = %c0) : (tensor<?xf32>, i32, i32) -> (tensor<?xf32>, i32, i32) {
    %go = arith.cmpi sgt, %k, %c1 : i32
    scf.condition(%go) %t, %k, %s : tensor<?xf32>, i32, i32
  } do {
  ^bb0(%t: tensor<?xf32>, %k: i32, %s: i32):
    %u = math.tanh %t : tensor<?xf32>
    %h = arith.shrsi %k, %c1 : i32
    %s1 = arith.addi %s, %c1 : i32
    scf.yield %u, %h, %s1 : tensor<?xf32>, i32, i32
  }
  return %r#0, %r#2 : tensor<?xf32>, i32
}

// -----
func.func @switch(%x: tensor<30xf32>, %i: index) -> tensor<30xf32> {
  %r = scf.index_switch %i -> tensor<30xf32>
  case 1 {
    %a = math.exp %x : tensor<30xf32>
    scf.yield %a : tensor<30xf32>
  }
  case 4 {
    %a = math.sin %x : tensor<30xf32>
    scf.yield %a : tensor<30xf32>
  }
  default {
    scf.yield %x : tensor<30xf32>
  }
  return %r : tensor<30xf32>
}

// -----
func.func @row_if_it_exists(%x: tensor<8x16xf32>, %p: tensor<i64>, %m: memref<16xf32>)
    -> (tensor<16xf32>, i64) {
  %k = tensor.extract %p[] : tensor<i64>
  %c8 = arith.constant 8 : i64
  %c = arith.cmpi slt, %k, %c8 : i64
  %r:2 = scf.if %c -> (tensor<16xf32>, i64) {
    cf.assert %c, "never"
    %i = arith.index_cast %k : i64 to index
    %a = tensor.extract_slice %x[%i, 0] [1, 16] [1, 1] : tensor<8x16xf32> to tensor<16xf32>
    %v = tensor.extract %x[%i, %i] : tensor<8x16xf32>
    linalg.fill ins(%v : f32) outs(%m : memref<16xf32>)
    scf.yield %a, %k : tensor<16xf32>, i64
  } else {
    %z = arith.constant dense<1.0> : tensor<16xf32>
    scf.yield %z, %c8 : tensor<16xf32>, i64
  }
  return %r#0, %r#1 : tensor<16xf32>, i64
}

// -----
func.func @compaction(%x: tensor<12xi32>, %o: tensor<12xi32>) -> (tensor<12xi32>, index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %z = arith.constant 0 : i32
  %n = arith.constant 12 : index
  %r:2 = scf.for %k = %c0 to %n step %c1 iter_args(%t = %o, %c = %c0) -> (tensor<12xi32>, index) {
    %j = tensor.extract %x[%k] : tensor<12xi32>
    %p = arith.cmpi sgt, %j, %z : i32
    %s:2 = scf.if %p -> (tensor<12xi32>, index) {
      %u = tensor.insert %j into %t[%c] : tensor<12xi32>
      %d = arith.addi %c, %c1 : index
      scf.yield %u, %d : tensor<12xi32>, index
    } else {
      scf.yield %t, %c : tensor<12xi32>, index
    }
    scf.yield %s#0, %s#1 : tensor<12xi32>, index
  }
  return %r#0, %r#1 : tensor<12xi32>, index
}

// -----
func.func @sum_on_scalars(%i: tensor<30xi32>) -> i32 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %z = arith.constant 0 : i32
  %n = arith.constant 30 : index
  %r = scf.for %k = %c0 to %n step %c1 iter_args(%t = %z) -> i32 {
    %j = tensor.extract %i[%k] : tensor<30xi32>
    %s = arith.addi %j, %t : i32
    scf.yield %s : i32
  }
  return %r : i32
}

// -----
func.func @segment_sums(%p: tensor<7xi32>, %v: tensor<?xf32>) -> tensor<6xf32> {
  %c1 = arith.constant 1 : index
  %z = arith.constant 0.0 : f32
  %r = tensor.generate {
  ^bb0(%i: index):
    %j = arith.addi %i, %c1 : index
    %a = tensor.extract %p[%i] : tensor<7xi32>
    %b = tensor.extract %p[%j] : tensor<7xi32>
    %ai = arith.index_cast %a : i32 to index
    %bi = arith.index_cast %b : i32 to index
    %s = scf.for %k = %ai to %bi step %c1 iter_args(%t = %z) -> f32 {
      %x = tensor.extract %v[%k] : tensor<?xf32>
      %u = arith.addf %t, %x : f32
      scf.yield %u : f32
    }
    tensor.yield %s : f32
  } : tensor<6xf32>
  return %r : tensor<6xf32>
}

// -----
func.func @collatz(%x: tensor<?x?xi32>) -> tensor<?x?xi32> {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c3 = arith.constant 3 : i32
  %r = linalg.map ins(%x : tensor<?x?xi32>) outs(%x : tensor<?x?xi32>) (%p: i32) {
    %pos = arith.cmpi sgt, %p, %c0 : i32
    %o = scf.if %pos -> i32 {
      %g:2 = scf.while (%a = %p, %n = %c0) : (i32, i32) -> (i32, i32) {
        %go = arith.cmpi ne, %a, %c1 : i32
        scf.condition(%go) %a, %n : i32, i32
      } do {
      ^bb0(%a: i32, %n: i32):
        %odd = arith.trunci %a : i32 to i1
        %h = arith.shrsi %a, %c1 : i32
        %t = arith.muli %a, %c3 : i32
        %u = arith.addi %t, %c1 : i32
        %m = arith.select %odd, %u, %h : i32
        %k = arith.addi %n, %c1 : i32
        scf.yield %m, %k : i32, i32
      }
      scf.yield %g#1 : i32
    } else {
      scf.yield %p : i32
    }
    linalg.yield %o : i32
  }
  return %r : tensor<?x?xi32>
}

// -----
func.func @guarded_assertion(%a: tensor<9xf32>, %i: tensor<20xi64>) -> tensor<20xf32> {
  %e = tensor.empty() : tensor<20xf32>
  %z = arith.constant 0 : i64
  %n = arith.constant 9 : i64
  %r = linalg.map ins(%i : tensor<20xi64>) outs(%e : tensor<20xf32>) (%k: i64, %o: f32) {
    %pos = arith.cmpi sge, %k, %z : i64
    scf.if %pos {
      %ok = arith.cmpi slt, %k, %n : i64
      cf.assert %ok, "too big" }
      %m = arith.maxsi %k, %z : i64
      %j = arith.index_cast %m : i64 to index
      %v = tensor.extract %a[%j] : tensor<9xf32>
      linalg.yield %v : f32
    }
    return %r : tensor<20xf32>
  }

// -----
func.func @online_exponentials(%x: tensor<?x?xf32>, %m0: tensor<?xf32>, %l0: tensor<?xf32>)
    -> (tensor<?xf32>, tensor<?xf32>) {
  %r:2 = linalg.generic {indexing_maps = [affine_map<(i,j) -> (i,j)>, affine_map<(i,j) -> (i)>, affine_map<(i,j) -> (i)>], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<?x?xf32>) outs(%m0, %l0 : tensor<?xf32>, tensor<?xf32>) {
  ^bb0(%v: f32, %m: f32, %l: f32):
    %n = arith.maximumf %v, %m : f32
    %a = arith.subf %m, %n : f32
    %b = arith.subf %v, %n : f32
    %ea = math.exp %a : f32
    %eb = math.exp %b : f32
    %s = math.fma %l, %ea, %eb : f32
    linalg.yield %n, %s : f32, f32
  } -> (tensor<?xf32>, tensor<?xf32>)
  return %r#0, %r#1 : tensor<?xf32>, tensor<?xf32>
}

// -----
func.func @running_sums(%x: tensor<4x9xf32>) -> (tensor<4xf32>, tensor<4x9xf32>) {
  %a = arith.constant dense<0.0> : tensor<4xf32>
  %e = tensor.empty() : tensor<4x9xf32>
  %r:2 = linalg.generic {indexing_maps = [affine_map<(i,j) -> (i,j)>, affine_map<(i,j) -> (i)>, affine_map<(i,j) -> (i,j)>], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<4x9xf32>) outs(%a, %e : tensor<4xf32>, tensor<4x9xf32>) {
  ^bb0(%v: f32, %p: f32, %q: f32):
    %1 = arith.addf %v, %p : f32
    linalg.yield %1, %1 : f32, f32
  } -> (tensor<4xf32>, tensor<4x9xf32>)
  return %r#0, %r#1 : tensor<4xf32>, tensor<4x9xf32>
}

// -----
func.func @histogram(%i: memref<?xi32>, %h: memref<5xi32>, %o: memref<?xi32>) {
  %c1 = arith.constant 1 : i32
  linalg.generic {indexing_maps = [affine_map<(d) -> (d)>, affine_map<(d) -> (d)>], iterator_types = ["reduction"]}
      ins(%i : memref<?xi32>) outs(%o : memref<?xi32>) {
  ^bb0(%a: i32, %b: i32):
    %k = arith.index_cast %a : i32 to index
    %v = memref.load %h[%k] : memref<5xi32>
    %u = arith.addi %v, %c1 : i32
    memref.store %u, %h[%k] : memref<5xi32>
    %d = linalg.index 0 : index
    %e = arith.index_cast %d : index to i32
    %g = arith.addi %e, %v : i32
    linalg.yield %g : i32
  }
  return
}

// -----
func.func @pairs(%x: tensor<40xi8>, %y: tensor<40xi8>, %f: tensor<40xf16>)
    -> (tensor<40xi8>, tensor<40xi1>, tensor<40xi8>, tensor<40xf16>, tensor<40xui16>) {
  %s, %o = arith.addui_extended %x, %y : tensor<40xi8>, tensor<40xi1>
  %l, %h = arith.mulsi_extended %x, %y : tensor<40xi8>
  %si, %co = math.sincos %f : tensor<40xf16>
  %u = tensor.bitcast %f : tensor<40xf16> to tensor<40xui16>
  return %s, %o, %h, %co, %u : tensor<40xi8>, tensor<40xi1>, tensor<40xi8>, tensor<40xf16>, tensor<40xui16>
}

// -----
func.func @clamp(%x: tensor<40xf32>) -> tensor<40xf32> {
  %lo = arith.constant dense<-0.5> : tensor<40xf32>
  %hi = arith.constant dense<0.25> : tensor<40xf32>
  %r = math.clampf %x to [%lo, %hi] : tensor<40xf32>
  return %r : tensor<40xf32>
}

// -----
func.func @gather(%x: tensor<5x?x7xf32>, %i: tensor<?x3x2xi32>) -> tensor<?x3x1x?x1xf32> {
  %r = tensor.gather %x[%i] gather_dims([0, 2]) unique : (tensor<5x?x7xf32>, tensor<?x3x2xi32>) -> tensor<?x3x1x?x1xf32>
  return %r : tensor<?x3x1x?x1xf32>
}

// -----
func.func @older_elementwise(%x: tensor<5x?xf16>, %o: tensor<5x?xf32>, %s: f32) -> tensor<5x?xf32> {
  %r = linalg.elemwise_binary {fun = #linalg.binary_fn<max_signed>}
      ins(%x, %s : tensor<5x?xf16>, f32) outs(%o : tensor<5x?xf32>) -> tensor<5x?xf32>
  %q = linalg.elemwise_unary ins(%r : tensor<5x?xf32>) outs(%o : tensor<5x?xf32>) -> tensor<5x?xf32>
  return %q : tensor<5x?xf32>
}

// -----
module attributes {torch.debug_module_name = "M"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @unread_global(%x: tensor<8xf32>) -> tensor<8xf32> {
    %r = math.exp %x : tensor<8xf32>
    return %r : tensor<8xf32>
  } }

// -----
func.func @rank(%x: tensor<3x?xf32>) -> index {
  %r = tensor.rank %x : tensor<3x?xf32>
  return %r : index
}

// -----
memref.global "private" constant @row : memref<3xf32> = dense<[1.0, 2.0, 0xFF800000]> {alignment = 64 : i64}
memref.global constant @ones : memref<300x300xf32> = dense<1.0>
memref.global "private" @unused : memref<4xi32> = uninitialized
func.func @bufferised(%x: memref<?xf32>) -> memref<?x3xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %size = memref.dim %x, %c0 : memref<?xf32>
  %rows = arith.divui %size, %c3 : index
  %shape = memref.alloc() : memref<2xindex>
  memref.store %rows, %shape[%c0] : memref<2xindex>
  memref.store %c3, %shape[%c1] : memref<2xindex>
  %matrix = memref.reshape %x(%shape) : (memref<?xf32>, memref<2xindex>) -> memref<?x3xf32>
  %row = memref.get_global @row : memref<3xf32>
  %any = memref.cast %row : memref<3xf32> to memref<?xf32, strided<[?], offset: ?>>
  %ones = memref.get_global @ones : memref<300x300xf32>
  %one = memref.load %ones[%c3, %c1] : memref<300x300xf32>
  %out = memref.alloc(%rows) : memref<?x3xf32>
  linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j)>,
                                   affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%matrix, %any : memref<?x3xf32>, memref<?xf32, strided<[?], offset: ?>>) outs(%out : memref<?x3xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %new = math.fma %a, %one, %b : f32
    linalg.yield %new : f32
  }
  %same, %trips = scf.for %i = %c0 to %rows step %c1 iter_args(%m = %out, %n = %c0) -> (memref<?x3xf32>, index) {
    memref.store %one, %m[%n, %c0] : memref<?x3xf32>
    %next = arith.addi %n, %c1 : index
    scf.yield %m, %next : memref<?x3xf32>, index
  }
  return %same : memref<?x3xf32>
}

// -----
func.func @only_asserts(%x: tensor<?xi32>) -> tensor<?xi32> {
  %zero = arith.constant 0 : i32
  linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%x : tensor<?xi32>) {
  ^bb0(%a: i32):
    %positive = arith.cmpi sgt, %a, %zero : i32
    cf.assert %positive, "must be positive"
    linalg.yield
  }
  return %x : tensor<?xi32>
}
