// Small programs at the ptx level, which exercise the runtime without the rest of the compiler.

// y[i] += alpha * x[i], with any strides. A NaN in x is reported.
ptx.kernel @axpy_kernel parameters [4, 8, 8, 8, 8, 8] threads 32 cluster 1 shared 0
    attributes {messages = ["axpy.py:3:5: x holds a NaN"]} {
  %alpha = ptx.op "ld.param.b32" ["param0"] : i32
  %x = ptx.op "ld.param.b64" ["param1"] : i64
  %x_stride = ptx.op "ld.param.b64" ["param2"] : i64
  %y = ptx.op "ld.param.b64" ["param3"] : i64
  %y_stride = ptx.op "ld.param.b64" ["param4"] : i64
  %count = ptx.op "ld.param.b64" ["param5"] : i64
  %word = ptx.op "ld.param.b64" ["param6"] : i64
  %lane = ptx.op "mov.u32" "%tid.x" : i32
  %block = ptx.op "mov.u32" "%ctaid.x" : i32
  %thread = ptx.op "mad.lo.s32" %block, 32, %lane : i32
  %i = ptx.op "cvt.u64.u32" %thread : i64
  %offset = ptx.op "mul.wide.u32" %thread, 4 : i64
  %inside = ptx.op "setp.lt.s64" %i, %count : i1
  ptx.op "griddepcontrol.wait"
  ptx.op "griddepcontrol.launch_dependents"
  scf.if %inside {
    %from = ptx.op "mad.lo.s64" %offset, %x_stride, %x : i64
    %to = ptx.op "mad.lo.s64" %offset, %y_stride, %y : i64
    %a = ptx.op "ld.global.b32" [%from+0] : i32
    %b = ptx.op "ld.global.b32" [%to+0] : i32
    %sum = ptx.op "fma.rn.f32" %alpha, %a, %b : i32
    ptx.op "st.global.b32" [%to+0], %sum
    %bad = ptx.op "setp.nan.f32" %a, %a : i1
    %code = ptx.op "mov.b32" 1 : i32
    ptx.op "st.global.b32" [%word+0], %code if %bad
  }
}

// Block b moves rows 8b to 8b + 7 of 64 16-bit columns through shared memory, by TMA.
ptx.kernel @tma_kernel parameters [128, 128] threads 32 cluster 1 shared 65536 {
  %source = ptx.op "cvta.param.u64" "param0" : i64
  %target = ptx.op "cvta.param.u64" "param1" : i64
  %tile = ptx.op "mov.u32" "smem" : i32
  %barrier = ptx.op "add.s32" %tile, 65528 : i32
  %lane = ptx.op "mov.u32" "%tid.x" : i32
  %block = ptx.op "mov.u32" "%ctaid.x" : i32
  %row = ptx.op "mul.lo.s32" %block, 8 : i32
  %zero = ptx.op "mov.b32" 0 : i32
  %first = ptx.op "setp.eq.s32" %lane, 0 : i1
  ptx.op "griddepcontrol.wait"
  scf.if %first {
    ptx.op "mbarrier.init.shared::cta.b64" [%barrier+0], 1
    ptx.op "fence.mbarrier_init.release.cluster"
    ptx.op "fence.proxy.async"
    ptx.op "mbarrier.arrive.expect_tx.shared::cta.b64" [%barrier+0], 1024
    ptx.op "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" [%tile+0], [%source, {%zero, %row}], [%barrier+0]
    ptx.mbarrier.wait %barrier, %zero
    ptx.op "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group" [%target, {%zero, %row}], [%tile+0]
    ptx.op "cp.async.bulk.commit_group"
    ptx.op "cp.async.bulk.wait_group" 0
  }
}

func.func @axpy(%alpha: f32, %x: !tile.view<?xf32>, %y: !tile.view<?xf32>) {
  %c31 = arith.constant 31 : index
  %c32 = arith.constant 32 : index
  %count = tile.dim %x, 0
  %other = tile.dim %y, 0
  %same = arith.cmpi eq, %count, %other : index
  host.assert %same, "x and y must be of one length"
  %x_stride = tile.stride %x, 0
  %y_stride = tile.stride %y, 0
  %padded = arith.addi %count, %c31 : index
  %blocks = arith.divsi %padded, %c32 : index
  ptx.launch @axpy_kernel blocks %blocks (%alpha, %x, %x_stride, %y, %y_stride, %count : f32, !tile.view<?xf32>, index, !tile.view<?xf32>, index, index)
  func.return
}

func.func @copy(%x: !tile.view<?x64xf16>, %y: !tile.view<?x64xf16>) {
  %c7 = arith.constant 7 : index
  %c8 = arith.constant 8 : index
  %rows = tile.dim %x, 0
  %padded = arith.addi %rows, %c7 : index
  %blocks = arith.divsi %padded, %c8 : index
  %source = async_copy.tensor_map %x : !async_copy.map<8x64xf16>
  %target = async_copy.tensor_map %y : !async_copy.map<8x64xf16>
  ptx.launch @tma_kernel blocks %blocks (%source, %target : !async_copy.map<8x64xf16>, !async_copy.map<8x64xf16>)
  func.return
}

// 2^doublings * x + [1, 2, 3, 4], through a new temporary for each doubling.
func.func @chain(%x: !tile.view<4xf32>, %doublings: index) -> !tile.view<4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %one = arith.constant 1.0 : f32
  %two = arith.addf %one, %one : f32
  %last = scf.for %step = %c0 to %doublings step %c1 iter_args(%from = %x) -> (!tile.view<4xf32>) {
    %to = host.alloc () zeroed : !tile.view<4xf32>
    %stride = tile.stride %from, 0
    ptx.launch @axpy_kernel blocks %c1 (%two, %from, %stride, %to, %c1, %c4 : f32, !tile.view<4xf32>, index, !tile.view<4xf32>, index, index)
    scf.yield %to : !tile.view<4xf32>
  }
  %bias = host.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32> -> !tile.view<4xf32>
  %out = host.alloc () zeroed : !tile.view<4xf32>
  %last_stride = tile.stride %last, 0
  ptx.launch @axpy_kernel blocks %c1 (%one, %last, %last_stride, %out, %c1, %c4 : f32, !tile.view<4xf32>, index, !tile.view<4xf32>, index, index)
  ptx.launch @axpy_kernel blocks %c1 (%one, %bias, %c1, %out, %c1, %c4 : f32, !tile.view<4xf32>, index, !tile.view<4xf32>, index, index)
  func.return %out : !tile.view<4xf32>
}

// Every kind of result: a view of an argument, a constant, a reversed view of one, and a number.
func.func @results(%x: !tile.view<?xf32>) -> (!tile.view<2xf32>, !tile.view<3xi32>, !tile.view<3xi32>, index) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %back = arith.constant -1 : index
  %count = tile.dim %x, 0
  %stride = tile.stride %x, 0
  %middle = tile.view %x offset %stride sizes [%c2] strides [%stride] : !tile.view<2xf32>
  %table = host.constant dense<[7, 8, 9]> : tensor<3xi32> -> !tile.view<3xi32>
  %reversed = tile.view %table offset %c2 sizes [%c3] strides [%back] : !tile.view<3xi32>
  func.return %middle, %table, %reversed, %count : !tile.view<2xf32>, !tile.view<3xi32>, !tile.view<3xi32>, index
}
