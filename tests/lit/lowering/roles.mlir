// RUN: warploom-opt %s -p async-to-ptx -t ptx | filecheck %s
// RUN: warploom-opt %s -p 'async-to-ptx{watchdog=true}' -t ptx | filecheck %s --check-prefix WATCHDOG

// Barriers are set up while the kernel before is still running. Roles are branches on the warp's number.
// CHECK:      .reqntid 384
// CHECK-NEXT: .minnctapersm 1
// CHECK:      .reqnctapercluster 2
// CHECK:      prefetch.tensormap
// CHECK:      mbarrier.init.shared::cta.b64 [%r{{[0-9]+}}+8192], 1;
// CHECK:      barrier.cluster.wait;
// CHECK:      griddepcontrol.wait;
// CHECK-NOT:  launch_dependents
// CHECK:      setmaxnreg.dec.sync.aligned.u32 40;
// CHECK:      elect.sync
// CHECK:      {{^ *}}mbarrier.arrive.expect_tx.shared::cta.b64 _, [%r{{[0-9]+}}+8192], 8192;
// CHECK:      {{^ *}}cp.async.bulk.tensor.2d{{.*}}multicast::cluster [{{.*}}+8192], 3;
// CHECK:      setmaxnreg.inc.sync.aligned.u32 232;
// CHECK:      mbarrier.try_wait.parity
// CHECK-NOT:  trap
// CHECK:      bar.sync 1, 256;
// CHECK:      mapa.shared::cluster.u32
// CHECK:      @%p{{[0-9]+}} mbarrier.arrive.shared::cluster.b64 _, [%r{{[0-9]+}}+8200];

// WATCHDOG:   %clock64
// WATCHDOG:   mbarrier.try_wait.parity
// WATCHDOG:   st.global.b32
// WATCHDOG:   trap;
func.func @plan(%x: !tile.view<?x?xf16>) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0 : i32
  %map = async_copy.tensor_map %x : !async_copy.map<32x64xf16>
  host.launch "roles" blocks %c2 warps 12 cluster 2 {
    %tile = tile.alloc "tile" offset 0 : !tile.shared<64x64xf16, panels 128 along 1>
    %full = mbarrier.alloc "full" slots 1 offset 8192
    %empty = mbarrier.alloc "empty" slots 1 offset 8200
    mbarrier.init %full arrivals 1
    mbarrier.init %empty arrivals 16
    mbarrier.fence
    warp.cluster_arrive relaxed
    warp.cluster_wait
    warp.role "load" warps 4 registers 40 single {
      %c32 = arith.constant 32 : index
      %rank = warp.rank
      %half = tile.convert %rank : index
      %row = arith.muli %half, %c32 : index
      mbarrier.arrive %full[%zero] per role expect 8192
      async_copy.load %map[%row, %c0] into %tile[%row, %c0] signal %full[%zero] multicast
      mbarrier.wait %empty[%zero] parity %zero
    }
    warp.role "use" warps 8 registers 232 {
      mbarrier.wait %full[%zero] parity %zero
      warp.sync role
      mbarrier.arrive %empty[%zero] per warp everywhere
    }
  }
  func.return
}
