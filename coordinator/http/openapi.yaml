openapi: 3.1.0
info:
  title: Muster
  version: v1
  description: >
    Reads the state of a Muster cluster, in the JSON that the command line prints. The comments in
    proto/muster/v1/client.proto say what each field means. Times are seconds since 1970. Every answer has an ETag;
    send it back in If-None-Match. An answer that is costly to make may be up to two seconds old.
servers:
  - url: /
security:
  - token: []
paths:
  /:
    get:
      operationId: getDashboard
      summary: The dashboard
      security: []
      responses:
        "200":
          description: Its one page.
          content: {text/html: {schema: {type: string}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /assets/{file}:
    get:
      operationId: getAsset
      summary: A file of the dashboard
      security: []
      parameters:
        - {name: file, in: path, required: true, schema: {type: string}}
      responses:
        "200":
          description: A script, a style sheet or the icon.
          content: {"*/*": {schema: {type: string}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /openapi.yaml:
    get:
      operationId: getOpenApi
      summary: This file
      security: []
      responses:
        "200":
          description: OpenAPI 3.1.
          content: {application/yaml: {schema: {type: string}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /healthz:
    get:
      operationId: getHealth
      summary: Whether the coordinator can serve
      security: []
      responses:
        "200":
          description: It can. The answer is 503 while it cannot store its state.
          content: {text/plain: {schema: {type: string}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /metrics:
    get:
      operationId: getPrometheusMetrics
      summary: Jobs and nodes for Prometheus
      responses:
        "200":
          description: The text format, version 0.0.4.
          content: {text/plain: {schema: {type: string}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /api/v1/jobs:
    get:
      operationId: listJobs
      summary: All jobs
      parameters:
        - name: after
          in: query
          description: The cursor in the Link header of the page before.
          schema: {type: string}
        - name: limit
          in: query
          description: Jobs on a page. Without it, all of them.
          schema: {type: integer, minimum: 1}
      responses:
        "200":
          description: Oldest first, without ranks and incidents.
          headers: {Link: {$ref: "#/components/headers/Link"}}
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Job"}}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /api/v1/jobs/{job}:
    get:
      operationId: getJob
      summary: One job
      parameters:
        - $ref: "#/components/parameters/Job"
        - name: ranks
          in: query
          description: With false, `ranks` is empty, which spares megabytes on a large job.
          schema: {type: boolean, default: true}
      responses:
        "200":
          description: What `muster status --json` prints.
          content: {application/json: {schema: {$ref: "#/components/schemas/Job"}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /api/v1/jobs/{job}/spec:
    get:
      operationId: getJobSpec
      summary: The resolved job
      parameters:
        - $ref: "#/components/parameters/Job"
      responses:
        "200":
          description: A job file with every default written out. Only its owner and admins get the values of `env`.
          content: {application/json: {schema: {type: object}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /api/v1/jobs/{job}/metrics:
    get:
      operationId: listMetrics
      summary: One row for each step
      parameters:
        - $ref: "#/components/parameters/Job"
        - name: after
          in: query
          description: Only rows of later steps.
          schema: {type: integer, minimum: 0, default: 0}
        - name: limit
          in: query
          description: The most rows on a page.
          schema: {type: integer, minimum: 1, maximum: 10000, default: 10000}
      responses:
        "200":
          description: In order, with rolled-back steps replaced.
          headers: {Link: {$ref: "#/components/headers/Link"}}
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/StepMetrics"}}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /api/v1/jobs/{job}/series:
    get:
      operationId: getSeries
      summary: The rows, reduced for a chart
      parameters:
        - $ref: "#/components/parameters/Job"
        - name: from
          in: query
          description: The first step.
          schema: {type: integer, minimum: 0, default: 0}
        - name: to
          in: query
          description: The last step. Without it, the newest.
          schema: {type: integer, minimum: 0}
        - name: points
          in: query
          description: There are at most this many buckets, and one more.
          schema: {type: integer, minimum: 1, maximum: 4000, default: 500}
        - name: names
          in: query
          description: The series wanted, separated by commas; `extra` stands for every other number. Without it, all of them.
          schema: {type: string, examples: ["loss,eval_loss"]}
      responses:
        "200":
          description: Buckets of steps, each with its least and greatest value, so that no spike is lost.
          content: {application/json: {schema: {$ref: "#/components/schemas/Series"}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /api/v1/jobs/{job}/events:
    get:
      operationId: listEvents
      summary: What has happened to a job
      parameters:
        - $ref: "#/components/parameters/Job"
        - name: after
          in: query
          description: Only events with a higher id.
          schema: {type: integer, minimum: 0, default: 0}
      responses:
        "200":
          description: Oldest first, at most 1,000.
          headers: {Link: {$ref: "#/components/headers/Link"}}
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Event"}}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /api/v1/jobs/{job}/checkpoints:
    get:
      operationId: listCheckpoints
      summary: The committed checkpoints
      parameters:
        - $ref: "#/components/parameters/Job"
      responses:
        "200":
          description: Oldest first.
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Checkpoint"}}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /api/v1/jobs/{job}/logs:
    get:
      operationId: readLogs
      summary: What the ranks have printed
      parameters:
        - $ref: "#/components/parameters/Job"
        - name: after
          in: query
          description: The `cursor` of the answer before.
          schema: {type: integer, minimum: 0, default: 0}
        - name: tail
          in: query
          description: Skips all but the last so many lines.
          schema: {type: integer, minimum: 1, maximum: 10000}
        - name: rank
          in: query
          description: Only the lines of this rank.
          schema: {type: integer, minimum: 0}
      responses:
        "200":
          description: At most about 1 MiB of lines. Ask again until `cursor` stays the same.
          content: {application/json: {schema: {$ref: "#/components/schemas/ReadLogsResponse"}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
  /api/v1/nodes:
    get:
      operationId: listNodes
      summary: All nodes
      responses:
        "200":
          description: By name.
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Node"}}}}
        "304": {$ref: "#/components/responses/Unchanged"}
        default: {$ref: "#/components/responses/Error"}
components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: "The token of a viewer, a user or an admin."}
  parameters:
    Job:
      name: job
      in: path
      required: true
      description: An id, or a name for the newest job of that name.
      schema: {type: string}
  headers:
    Link:
      description: '`<?after=CURSOR>; rel="next"`, relative to the request. The last page has none.'
      schema: {type: string}
  responses:
    Unchanged:
      description: If-None-Match holds the ETag of the answer.
    Error:
      description: >
        400 for a bad or unknown parameter, 401 without a live token, 403 with a worker's token, 404 for an unknown
        job, 429 for a token that calls too often, and 503 while the coordinator cannot serve.
      content: {application/json: {schema: {type: object, properties: {error: {type: string}}}}}
  schemas:
    Real: {type: [number, "null"], description: Null where the value is not finite.}
    Series:
      type: object
      properties:
        first_step: {type: integer, description: 0 if there is no row.}
        last_step: {type: integer}
        width: {type: integer, description: "Steps to a bucket, a power of two."}
        loss: {$ref: "#/components/schemas/Points"}
        eval_loss: {$ref: "#/components/schemas/Points"}
        loss_scale: {$ref: "#/components/schemas/Points"}
        grad_norm: {$ref: "#/components/schemas/Points"}
        lr: {$ref: "#/components/schemas/Points"}
        tokens_per_second: {$ref: "#/components/schemas/Points"}
        step_seconds: {$ref: "#/components/schemas/Points"}
        reward_margin: {$ref: "#/components/schemas/Points"}
        reward_accuracy: {$ref: "#/components/schemas/Points"}
        extra:
          description: Every other number that the rows have, by its name.
          type: object
          additionalProperties: {$ref: "#/components/schemas/Points"}
    Points:
      description: One for each bucket in which the series has a value, with seven significant digits.
      type: array
      items:
        type: array
        prefixItems:
          - {title: step, type: integer, description: The first at which the greatest value was seen.}
          - {title: mean, type: [number, "null"]}
          - {title: min, type: [number, "null"]}
          - {title: max, type: [number, "null"]}
          - {title: count, type: integer, description: "Finite values, which the three before describe."}
          - {title: not_finite, type: integer}
    Job:
      type: object
      properties:
        id: {type: string}
        name: {type: string}
        state: {enum: ["", PENDING, STARTING, RUNNING, RECOVERING, PAUSED, COMPLETED, FAILED, CANCELLED]}
        reason: {type: string}
        step: {type: integer}
        total_steps: {type: integer}
        loss: {$ref: "#/components/schemas/Real"}
        loss_scale: {$ref: "#/components/schemas/Real"}
        grad_norm: {$ref: "#/components/schemas/Real"}
        generation: {type: integer}
        last_checkpoint_step: {type: integer}
        last_good_checkpoint: {type: string}
        eval_loss: {$ref: "#/components/schemas/Real"}
        eval_step: {type: integer}
        weights_digest: {type: string}
        ranks: {type: array, items: {$ref: "#/components/schemas/Rank"}}
        incidents: {type: array, items: {$ref: "#/components/schemas/Incident"}}
        warnings: {type: array, items: {type: string}}
        output_dir: {type: string}
        parallel: {type: object, description: The parallel section of a job file.}
        step_seconds: {$ref: "#/components/schemas/Real"}
        tokens_per_second: {$ref: "#/components/schemas/Real"}
        skipped_steps: {type: integer}
        empty_steps: {type: integer}
        last_snapshot_step: {type: integer}
        snapshot_bytes: {type: integer}
        submit_time: {$ref: "#/components/schemas/Real"}
        end_time: {$ref: "#/components/schemas/Real"}
        protection_cost: {$ref: "#/components/schemas/Real"}
        owner: {type: string}
        priority: {type: integer}
        exit_status: {type: integer}
        goodput: {$ref: "#/components/schemas/Real"}
        remaining_seconds: {$ref: "#/components/schemas/Real"}
        time_split: {$ref: "#/components/schemas/TimeSplit"}
        model_flops_per_second: {$ref: "#/components/schemas/Real"}
        profile: {$ref: "#/components/schemas/Profile"}
        spikes: {description: The newest 50., type: array, items: {$ref: "#/components/schemas/Spike"}}
    Spike:
      type: object
      properties:
        first_step: {type: integer}
        last_step: {type: integer}
        peak_loss: {$ref: "#/components/schemas/Real"}
        usual_loss: {$ref: "#/components/schemas/Real"}
        outcome: {enum: ["", ongoing, recovered, lasting, corruption, skipped]}
        skipped: {$ref: "#/components/schemas/SampleRange"}
    SampleRange:
      type: object
      properties:
        first: {type: integer}
        last: {type: integer}
    Rank:
      type: object
      properties:
        rank: {type: integer}
        node: {type: string}
        pid: {type: integer}
        stage: {type: integer}
        dp: {type: integer}
        tp: {type: integer}
        cp: {type: integer}
        slot: {type: integer}
        health: {enum: ["", starting, ok, slow, stopped, lost]}
        memory_bytes: {type: integer}
        peak_memory_bytes: {type: integer}
        busy_step_seconds: {$ref: "#/components/schemas/Real"}
    Incident:
      type: object
      properties:
        cause: {enum: ["", engine_killed, engine_crashed, engine_error, node_lost, node_silent,
                       hang, broken_link, collective_failed, replica_drift, out_of_memory, corruption, loss_spike]}
        rank: {type: integer}
        node: {type: string}
        steps_lost: {type: integer}
        recovery_ms: {$ref: "#/components/schemas/Real"}
        restored_from: {enum: ["", replica, snapshot, checkpoint, start]}
        detail: {type: string}
        log_tail: {description: Only of the newest 20 incidents., type: array, items: {type: string}}
        time: {$ref: "#/components/schemas/Real"}
        generation: {type: integer}
        step: {type: integer}
        phases: {$ref: "#/components/schemas/IncidentPhases"}
    IncidentPhases:
      type: object
      properties:
        detect_ms: {$ref: "#/components/schemas/Real"}
        place_ms: {$ref: "#/components/schemas/Real"}
        connect_ms: {$ref: "#/components/schemas/Real"}
        restore_ms: {$ref: "#/components/schemas/Real"}
    TimeSplit:
      type: object
      properties:
        forward: {$ref: "#/components/schemas/Real"}
        backward: {$ref: "#/components/schemas/Real"}
        communication: {$ref: "#/components/schemas/Real"}
        waiting: {$ref: "#/components/schemas/Real"}
        update: {$ref: "#/components/schemas/Real"}
        data: {$ref: "#/components/schemas/Real"}
        other: {$ref: "#/components/schemas/Real"}
    Profile:
      type: object
      properties:
        id: {type: integer}
        path: {type: string}
        error: {type: string}
        first_step: {type: integer}
        last_step: {type: integer}
    StepMetrics:
      type: object
      properties:
        step: {type: integer}
        loss: {$ref: "#/components/schemas/Real"}
        loss_scale: {$ref: "#/components/schemas/Real"}
        overflow: {type: boolean}
        grad_norm: {$ref: "#/components/schemas/Real"}
        lr: {$ref: "#/components/schemas/Real"}
        tokens: {type: integer}
        step_seconds: {$ref: "#/components/schemas/Real"}
        tokens_per_second: {$ref: "#/components/schemas/Real"}
        eval_loss: {$ref: "#/components/schemas/Real"}
        eval_perplexity: {$ref: "#/components/schemas/Real"}
        balance_loss: {$ref: "#/components/schemas/Real"}
        expert_tokens: {type: array, items: {type: integer}}
        input_tokens: {type: integer}
        reward_margin: {$ref: "#/components/schemas/Real"}
        reward_accuracy: {$ref: "#/components/schemas/Real"}
        z_loss: {$ref: "#/components/schemas/Real"}
      additionalProperties: {$ref: "#/components/schemas/Real"}
    Event:
      type: object
      properties:
        id: {type: integer}
        time: {$ref: "#/components/schemas/Real"}
        severity: {enum: ["", info, warning, error]}
        message: {type: string}
    Checkpoint:
      type: object
      properties:
        step: {type: integer}
        generation: {type: integer}
        path: {type: string}
        bytes: {type: integer}
        time: {$ref: "#/components/schemas/Real"}
        milestone: {type: boolean}
        last_good: {type: boolean}
        eval_loss: {$ref: "#/components/schemas/Real"}
        best: {type: boolean}
        verified: {type: boolean}
    ReadLogsResponse:
      type: object
      properties:
        lines: {type: array, items: {$ref: "#/components/schemas/LogLine"}}
        cursor: {type: integer}
    LogLine:
      type: object
      properties:
        rank: {type: integer}
        time: {$ref: "#/components/schemas/Real"}
        text: {type: string}
    Node:
      type: object
      properties:
        name: {type: string}
        state: {enum: ["", READY, DRAINING, DRAINED, QUARANTINED, LOST]}
        reason: {type: string}
        address: {type: string}
        device: {enum: ["", auto, cpu, cuda]}
        slots: {type: integer}
        free_slots: {type: integer}
        pid: {type: integer}
        memory_bytes: {type: integer}
        snapshot_bytes: {type: integer}
        last_heartbeat_time: {$ref: "#/components/schemas/Real"}
        jobs: {type: array, items: {type: string}}
        standby_engines: {type: integer}
        labels: {type: object, additionalProperties: {type: string}}
        cordoned: {type: boolean}
        gpu_memory_bytes: {type: integer}
        platform: {type: object, properties: {build: {type: string}, hardware: {type: string}}}
        unconfined_reason: {type: string}
