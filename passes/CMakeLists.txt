graft_layer(passes
  arm_request.cc
  convert_precision.cc cost.cc decode_flash.cc fuse_attention.cc gate.cc
  phase.cc resolve.cc selection.cc site.cc
  recognition/fused_arm.cc recognition/index_map.cc recognition/operands.cc
  recognition/recognise.cc recognition/score_function.cc
  USES graft::ir)
