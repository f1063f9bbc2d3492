graft_layer(ir
  attention.cc builder.cc decoder_names.cc decompose.cc decompose_linear.cc
  decompose_varlen.cc dim.cc elementwise.cc linear_attention.cc score_program.cc
  folding_builder.cc graph.cc known_values.cc ops.cc target.cc tensor.cc type.cc
  sample.cc varlen_attention.cc verifier.cc
  support/file.cc support/parallel.cc support/progress.cc support/text.cc
  text/attribute_printer.cc text/parser.cc text/printer.cc text/scanner.cc
  USES absl::cleanup absl::flat_hash_map absl::node_hash_map absl::status
       absl::statusor absl::strings spdlog::spdlog absl::function_ref Threads::Threads)
