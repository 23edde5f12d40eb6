// RUN: warploom-opt %s --split-input-file | warploom-opt --split-input-file -p tt-to-tile | filecheck %s

// A pointer becomes an array and the grid's extents come last. A splat stays a scalar, and a multiple is tested.
// CHECK-LABEL: func.func @clear(%x: !tile.view<?xf32>, %n: i32, %programs_x: index, %programs_y: index)
// CHECK:         %[[N:.*]] = arith.muli %{{.*}}, %c16
// CHECK:         %[[X:.*]] = tile.assume %{{.*}} likely unit 0 align 16
// CHECK:         arith.cmpi eq, %[[N]], %n
// CHECK:         tile.grid "clear" (%{{.*}}) to (%programs_y, %programs_x)
// CHECK:           %inside = tile.elementwise lt %at, %[[N]]
// CHECK:           tile.scatter %{{.*}}, %[[X]][%{{.*}}] mask %inside
// CHECK:         tile.grid "clear_strided"
// CHECK:           tile.elementwise lt %{{.*}}, %n :
tt.func public @clear(%x: !tt.ptr<f32> {tt.divisibility = 16 : i32}, %n: i32 {tt.divisibility = 16 : i32}) {
  %zeros = arith.constant dense<0.0> : tensor<64xf32>
  %row = tt.get_program_id y : i32
  %at = tt.make_range {end = 64 : i32, start = 0 : i32} : tensor<64xi32>
  %ends = tt.splat %n : i32 -> tensor<64xi32>
  %inside = arith.cmpi slt, %at, %ends : tensor<64xi32>
  %first = tt.addptr %x, %row : !tt.ptr<f32>, i32
  %firsts = tt.splat %first : !tt.ptr<f32> -> tensor<64x!tt.ptr<f32>>
  %all = tt.addptr %firsts, %at : tensor<64x!tt.ptr<f32>>, tensor<64xi32>
  tt.store %all, %zeros, %inside cacheModifier = cs : tensor<64x!tt.ptr<f32>>
  tt.return
}

// -----

// A loop that moves all its pointers alike carries one scalar.
// CHECK-LABEL: func.func @walk
// CHECK:         scf.for {{.*}} -> (index) {
tt.func public @walk(%x: !tt.ptr<i32>, %n: i32) {
  %steps = arith.constant dense<8> : tensor<8xi32>
  %at = tt.make_range {end = 8 : i32, start = 0 : i32} : tensor<8xi32>
  %firsts = tt.splat %x : !tt.ptr<i32> -> tensor<8x!tt.ptr<i32>>
  %start = tt.addptr %firsts, %at : tensor<8x!tt.ptr<i32>>, tensor<8xi32>
  %end = scf.for %i = %n to %n step %n iter_args(%all = %start) -> (tensor<8x!tt.ptr<i32>>) : i32 {
    tt.store %all, %at : tensor<8x!tt.ptr<i32>>
    %next = tt.addptr %all, %steps : tensor<8x!tt.ptr<i32>>, tensor<8xi32>
    scf.yield %next : tensor<8x!tt.ptr<i32>>
  }
  tt.return
}

// -----

// Pointers that share a storage are indices into one array, which is read as each one's dtype.
// CHECK-LABEL: func.func @shared(%a: !tile.view<?xf32>, %a_start: index, %b_start: index, %programs_x: index)
// CHECK:         %[[A:.*]] = tile.assume %a unit 0 align 4
// CHECK:         host.reinterpret %[[A]] : !tile.view<?xui32>
// CHECK:           tile.gather %[[A]][%a_start]
// CHECK:           tile.atomic max %{{.*}}, %{{.*}}[%b_start] order relaxed : ui32
tt.func public @shared(%a: !tt.ptr<f32> {warploom.storage = 0}, %b: !tt.ptr<i32> {warploom.storage = 0}) {
  %x = tt.load %a {cachePolicy = #tt.cache_policy<cache_modifier = cg>} : !tt.ptr<f32>
  %bits = tt.bitcast %x : f32 -> i32
  %old = tt.atomic_rmw umax, relaxed, gpu, %b, %bits : (!tt.ptr<i32>, i32) -> i32
  tt.return
}

// -----

// A pointer into either of two arrays accesses each under a mask.
// CHECK-LABEL: func.func @either
// CHECK:         tile.scatter %x, %a_1[%{{.*}}] mask
// CHECK:         tile.scatter %x, %b_1[%{{.*}}] mask
tt.func public @either(%a: !tt.ptr<f32>, %b: !tt.ptr<f32>, %first: i1, %x: f32) {
  %chosen = arith.select %first, %a, %b : !tt.ptr<f32>
  tt.store %chosen, %x : !tt.ptr<f32>
  tt.return
}

// -----

// A descriptor is a view of the host plan. Only a dot that says so uses tf32, and a plain sum needs no region.
// CHECK-LABEL: func.func @described
// CHECK:         tile.view
// CHECK:         tile.grid
// CHECK:           %x = tile.load %{{.*}} axes [0, 1] : !tile.reg<16x16xf32>
// CHECK:           %rough = tile.matmul %x, %x tf32 :
// CHECK:           %exact = tile.matmul %x, %x plus %rough :
// CHECK:           tile.reduce add %exact axis 1
tt.func public @described(%p: !tt.ptr<f32>, %n: i32, %pitch: i64) {
  %zeros = arith.constant dense<0.0> : tensor<16x16xf32>
  %d = tt.make_tensor_descriptor %p, [%n, %n], [%pitch, %pitch] : <f32>, <tensor<16x16xf32>>
  %x = tt.descriptor_load %d[%n, %n] : !tt.tensordesc<16x16xf32> -> tensor<16x16xf32>
  %rough = tt.dot %x, %x, %zeros, inputPrecision = tf32 : tensor<16x16xf32> * tensor<16x16xf32> -> tensor<16x16xf32>
  %exact = tt.dot %x, %x, %rough : tensor<16x16xf32> * tensor<16x16xf32> -> tensor<16x16xf32>
  %sums = "tt.reduce"(%exact) <{axis = 1 : i32}> ({
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    tt.reduce.return %sum : f32
  }) : (tensor<16x16xf32>) -> tensor<16xf32>
  tt.print "sums: " {hex = false, isSigned = array<i32: 0>} : %sums : tensor<16xf32>
  tt.return
}
