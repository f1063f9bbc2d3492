graft_layer(passes
  arm_request.cc
  convert_precision.cc cost.cc decode_flash.cc fuse_attention.cc gate.cc
  hoist_slice.cc padding.cc phase.cc resolve.cc selection.cc site.cc
  recognition/arm_writer.cc recognition/bounds.cc recognition/constants.cc
  recognition/explorer.cc recognition/factors.cc recognition/feature_map.cc
  recognition/formula.cc recognition/index_space.cc recognition/lifter.cc
  recognition/linear.cc recognition/probe.cc recognition/product.cc
  recognition/recognise.cc recognition/score_compiler.cc recognition/simplify.cc
  recognition/size_facts.cc recognition/softmax_arm.cc
  recognition/visibility.cc recognition/weights.cc
  USES graft::ir)
