# A job for the Dask operator: it starts a scheduler and workers, runs the fit, and deletes them. See README.md.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: lakm
spec:
  job:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000 # must be able to write to /data
        seccompProfile: { type: RuntimeDefault }
      volumes: &volumes
        - { name: data, persistentVolumeClaim: { claimName: lakm-data } }
        - { name: tls, secret: { secretName: lakm-tls } }
      containers:
        - name: fit
          image: &image lakm-scale
          args:
            - lakm
            - fit
            - /data/points.zarr
            - --out=/data/model
            - --scratch-dir=/data
            - --scheduler=$(DASK_SCHEDULER_ADDRESS)
          resources:
            requests: { cpu: "2", memory: 3Gi }
            limits: { memory: 3Gi }
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: &mounts
            - { name: data, mountPath: /data }
            - { name: tls, mountPath: /tls, readOnly: true }
          # A Dask port runs the code of whoever connects, so each takes only TLS connections that hold the key.
          env: &env
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: DASK_SCHEDULER_ADDRESS, value: "tls://lakm-scheduler:8786" }
            - { name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True" }
            - { name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 600s } # pods start in any order
            - { name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /tls/tls.crt }
            - { name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT, value: /tls/tls.crt }
            - { name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY, value: /tls/tls.key }
            - { name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT, value: /tls/tls.crt }
            - { name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY, value: /tls/tls.key }
            - { name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT, value: /tls/tls.crt }
            - { name: DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY, value: /tls/tls.key }
            # Without this module, a CPython bug lets one broken TLS connection close the others of its process.
            - name: DASK_DISTRIBUTED__SCHEDULER__PRELOAD
              value: &preload "['lakm_scale.execution.executors.tls_errors']"
            - { name: DASK_DISTRIBUTED__NANNY__PRELOAD, value: *preload }
            - { name: DASK_DISTRIBUTED__WORKER__PRELOAD, value: *preload }
  cluster:
    spec:
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          volumes: *volumes
          containers:
            - name: scheduler
              image: *image
              args:
                - dask
                - scheduler
                - --host=$(POD_IP)
                - --port=8786
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0 # its web server has no login
              ports:
                - { name: tcp-comm, containerPort: 8786, protocol: TCP }
              resources:
                requests: { cpu: "1", memory: 2Gi }
                limits: { memory: 2Gi }
              securityContext: *confined
              volumeMounts: *mounts
              env: *env
        service:
          type: ClusterIP
          selector: { dask.org/cluster-name: lakm, dask.org/component: scheduler }
          ports:
            - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - --name=$(DASK_WORKER_NAME)
                - --host=$(POD_IP)
                - --nthreads=4
                - --memory-limit=5GB
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              resources:
                requests: { cpu: "4", memory: 5Gi }
                limits: { memory: 5Gi }
              securityContext: *confined
              volumeMounts: *mounts
              env: *env
