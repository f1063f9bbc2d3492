// Builds a model in plain C, and hands its attention back to the compiler that
// built it. Include it as "graft/c_builder.h". Errors are as in c_api.h.
//
// Types, sizes and attributes are written as in the text form of docs/ir.md.
#pragma once

#include "graft/c_api.h"

// NOLINTBEGIN(*-identifier-naming, *-use-using): this is C.
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// It evaluates small tensors, drops layout ops that change nothing and merges
// equal nodes, so a call may give a value that an earlier one gave. A call that
// fails changes nothing.
typedef struct graft_builder graft_builder;

// A node's first result. Its further results are the numbers that follow.
typedef int64_t graft_value;

// `symbols` gives sizes their ranges. Any other size has the default range.
graft_status graft_builder_create(const graft_bound* symbols, size_t count,
                                  graft_builder** builder);
void graft_builder_free(graft_builder* builder);

// `type` is as "f16[batch,8,n,64]".
graft_status graft_builder_input(graft_builder* builder, const char* name,
                                 const char* type, graft_value* value);
// Takes over the tensor, even if it fails. Dense elements stay where they are,
// and must not change until the deleter is called. `name` may be null.
graft_status graft_builder_constant(graft_builder* builder, const char* name,
                                    DLManagedTensorVersioned* tensor,
                                    graft_value* value);
// As op "softmax" with attributes "{axis=3}". They and `name`, by which remarks
// speak of the node, may be null. Ops with regions cannot be built.
graft_status graft_builder_node(graft_builder* builder, const char* name,
                                const char* op, const char* attributes,
                                const graft_value* operands, size_t count,
                                graft_value* value);
// The caller releases the text with graft_string_free.
graft_status graft_builder_type(const graft_builder* builder, graft_value value,
                                char** type);
graft_status graft_builder_output(graft_builder* builder, const char* name,
                                  graft_value value);

// What the outputs need of the graph so far. The builder can go on, or be
// freed.
graft_status graft_builder_model(const graft_builder* builder,
                                 graft_model** model);

// The attention in a graph, for a compiler that runs the rest itself.
typedef struct graft_sites graft_sites;

// The options are as for graft_model_explain; of them, the device and the
// kernel count. `held` lists the values that the caller's own graph has: a site
// grows until its operands and results are among them. Null stands for all.
graft_status graft_builder_sites(const graft_builder* builder,
                                 const graft_options* options,
                                 const graft_value* held, size_t held_count,
                                 graft_sites** sites);
void graft_sites_free(graft_sites* sites);

// A list with an entry for each candidate, as docs/apis.md describes it. The
// text holds as long as `sites`.
const char* graft_sites_json(const graft_sites* sites);
// Arm 1 of an entry that has one. Its inputs are the operands and its outputs
// the results, each named by its place in that list, from "0" on.
graft_status graft_sites_model(const graft_sites* sites, size_t index,
                               graft_model** model);

#pragma GCC visibility pop
#ifdef __cplusplus
}  // extern "C"
#endif
// NOLINTEND(*-identifier-naming, *-use-using)
